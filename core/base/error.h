#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace roundel {

// Each kind becomes one Python exception class.
enum class ErrorKind : uint8_t {
  Invalid,   // This rank's own arguments are wrong. Nothing was announced.
  NoRows,    // Likewise: a 0-d tensor was given where rows are needed.
  Mismatch,  // The ranks disagree. Nothing was written, and the engine goes on.
  PeerLost,
  Shutdown,
  Internal,
  NotInitialized,
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// "a, b, c"
template <class Items>
std::string list_of(const Items& items) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : ", ", item);
  return text;
}

class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(ErrorKind kind, const Parts&... parts)
      : std::runtime_error(concat(parts...)), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace roundel
