// Runs the tests that are named on the command line, or all of them.
#include <algorithm>
#include <span>

#include "tests/testing.h"

int main(int argc, char** argv) {
  const std::span wanted(argv + 1, argc - 1);
  for (const auto& [name, test] : roundel::testing::tests()) {
    if (!wanted.empty() && std::ranges::find(wanted, name) == wanted.end()) continue;
    test();
    std::printf("ok %s\n", name.c_str());
    std::fflush(stdout);
  }
}
