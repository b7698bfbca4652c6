#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace roundel {

// IEEE arithmetic in this thread, for its lifetime. A framework may have its threads flush tiny
// numbers to zero; which thread executes an operation must not change a bit of the result.
class DefaultArithmetic {
#ifdef __x86_64__
  // By the register, since the portable way costs a tenth of a small operation.
  static constexpr unsigned kDefault = 0x1F80;
  static constexpr unsigned kStickyFlags = 0x3F;
  const unsigned before_ = _mm_getcsr();
  const bool differs_ = (before_ & ~kStickyFlags) != kDefault;

 public:
  DefaultArithmetic() {
    if (differs_) _mm_setcsr(kDefault);
  }
  ~DefaultArithmetic() {
    if (differs_) _mm_setcsr(before_);
  }
#else
  std::fenv_t before_{};

 public:
  DefaultArithmetic() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&before_); }
#endif
};

}  // namespace roundel
