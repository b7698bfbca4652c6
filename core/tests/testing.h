// The few things that these tests need of a framework. The build uses nothing but the compiler.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

namespace roundel::testing {

inline std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

}  // namespace roundel::testing

#define TEST(name)                                                                  \
  void name();                                                                      \
  const bool name##_listed = roundel::testing::tests().emplace(#name, name).second; \
  void name()

// Ends the process, because the other ranks' threads would wait for this one for ever.
#define CHECK(...)                                                                   \
  do {                                                                               \
    if (!(__VA_ARGS__)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::_Exit(1);                                                                 \
    }                                                                                \
  } while (false)
