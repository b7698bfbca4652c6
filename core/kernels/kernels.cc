#include "kernels/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

#include "base/error.h"
#include "kernels/variants.h"

namespace roundel {
namespace {

// Frameworks flush subnormals to zero on some of their threads. Every rank must get the same
// bits, whichever thread does the work.
class DefaultFloatMode {
#ifdef __x86_64__
 public:
  DefaultFloatMode() {
    if (changed()) _mm_setcsr(before_ & ~kFlushAndRounding);
  }
  ~DefaultFloatMode() {
    if (changed()) _mm_setcsr(before_);
  }

 private:
  static constexpr unsigned kFlushAndRounding = 0xE040;
  bool changed() const { return (before_ & kFlushAndRounding) != 0; }
  unsigned before_ = _mm_getcsr();
#endif
};

// Restates `reduction` in the terms that the kernels know.
Reduction simplified(Reduction reduction) {
  const DTypeInfo& type = info(reduction.dtype);
  if (type.family == Family::Bool) {
    const bool any = reduction.op == ReduceOp::Sum || reduction.op == ReduceOp::Max;
    reduction.op = any ? ReduceOp::Max : ReduceOp::Min;
    reduction.dtype = DType::UInt8;
  } else if (type.family == Family::Complex && reduction.op != ReduceOp::Product) {
    reduction.dtype = find_dtype(Family::Float, type.bytes / 2).value_or(reduction.dtype);
  }
  return reduction;
}

bool has_vector_form(const Reduction& reduction) {
  const Family family = info(reduction.dtype).family;
  if (family != Family::Int && family != Family::UInt) return is_common_float(reduction.dtype);
  return reduction.op != ReduceOp::Average && reduction.prescale == 1 && reduction.postscale == 1;
}

}  // namespace

std::vector<const Variant*> Kernels::runnable() {
  std::vector<const Variant*> variants{&kPortable};
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  if (f16c && __builtin_cpu_supports("avx2")) variants.push_back(&kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    variants.push_back(&kAvx512);
  }
#endif
  return variants;
}

Kernels::Kernels(std::string_view name) : variant_(nullptr) {
  std::vector<const char*> names;
  for (const Variant* variant : runnable()) {
    if (name == "auto" || name == variant->name) variant_ = variant;
    names.push_back(variant->name);
  }
  if (variant_ == nullptr) {
    throw Error(ErrorKind::Invalid, "this processor cannot run the ", name,
                " kernels. Set ROUNDEL_SIMD to one of: auto, ", list_of(names), ".");
  }
}

void Kernels::reduce(const Reduction& reduction, std::span<const std::byte* const> sources,
                     std::byte* out, std::byte* copy, size_t bytes) const {
  [[maybe_unused]] const DefaultFloatMode mode;
  const ReduceCall call{simplified(reduction), sources.data(), sources.size(), out, copy, bytes};
  (has_vector_form(call.reduction) ? variant_->reduce : reduce_scalar)(call);
}

void Kernels::convert(DType from_type, const std::byte* from, DType to_type, std::byte* to,
                      size_t count) const {
  [[maybe_unused]] const DefaultFloatMode mode;
  variant_->convert(from_type, from, to_type, to, count);
}

}  // namespace roundel
