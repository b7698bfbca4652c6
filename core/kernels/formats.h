// How each stored type is loaded into a vector register and stored back.
//
// Included by simd.cc alone, which is compiled once for each instruction set. Everything is in
// an unnamed namespace, so that the copies can never be merged by the linker.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace roundel {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

#ifdef __AVX512F__
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t Bytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));  // NOLINT(modernize-use-using)
};

using Floats = VectorOf<float>::Type;
using Words = VectorOf<uint32_t>::Type;
using Shorts = VectorOf<uint16_t, kVectorBytes / 2>::Type;
using Doubles = VectorOf<double, kVectorBytes * 2>::Type;

template <class Vector>
Vector load_bytes(const std::byte* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
void store_bytes(std::byte* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

inline Words bits_of(Floats values) { return reinterpret_cast<Words>(values); }
inline Floats floats_of(Words bits) { return reinterpret_cast<Floats>(bits); }

template <class T>
struct Native {
  using Scalar = T;
  using Vector = typename VectorOf<T>::Type;
  static constexpr size_t kStoredBytes = kVectorBytes;
  static Vector load(const std::byte* from) { return load_bytes<Vector>(from); }
  static void store(std::byte* to, Vector values) { store_bytes(to, values); }
};

template <size_t StoredBytes>
struct ThroughFloat {
  using Scalar = float;
  using Vector = Floats;
  static constexpr size_t kStoredBytes = StoredBytes;
};

// For conversion only: doubles are reduced as Native<double>.
struct NarrowedDouble : ThroughFloat<sizeof(Doubles)> {
  static Floats load(const std::byte* from) {
    Doubles wide;
    std::memcpy(&wide, from, sizeof wide);
    return __builtin_convertvector(wide, Floats);
  }
  static void store(std::byte* to, Floats values) {
    const Doubles wide = __builtin_convertvector(values, Doubles);
    std::memcpy(to, &wide, sizeof wide);
  }
};

struct BFloat : ThroughFloat<sizeof(Shorts)> {
  static Floats load(const std::byte* from) {
    return floats_of(__builtin_convertvector(load_bytes<Shorts>(from), Words) << 16);
  }
  static void store(std::byte* to, Floats values) {
    const Words bits = bits_of(values);
    const Words nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    // Rounding could carry a NaN's fraction away and leave an infinity.
    const Words quiet_nan = (bits >> 16) | 0x40;
    store_bytes(to, __builtin_convertvector(values != values ? quiet_nan : nearest_even, Shorts));
  }
};

struct Half : ThroughFloat<sizeof(Shorts)> {
#ifdef __AVX512F__
  // The masked forms, because GCC 12 warns about the undefined operand of the plain ones.
  static Floats load(const std::byte* from) {
    return _mm512_maskz_cvtph_ps(0xFFFF, load_bytes<__m256i>(from));
  }
  static void store(std::byte* to, Floats values) {
    store_bytes(to, _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__F16C__)
  static Floats load(const std::byte* from) { return _mm256_cvtph_ps(load_bytes<__m128i>(from)); }
  static void store(std::byte* to, Floats values) {
    store_bytes(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static constexpr uint32_t kExponentShift = (127 - 15) << 23;

  static Floats load(const std::byte* from) {
    const Words half = __builtin_convertvector(load_bytes<Shorts>(from), Words);
    const Words magnitude = half & 0x7FFF;
    const Words normal = (magnitude << 13) + kExponentShift;
    // Half a float's last place is worth 2^-24, the unit of a subnormal half.
    const Words subnormal = bits_of(floats_of(magnitude | 0x3F000000) - 0.5F);
    const Words finite = magnitude < 0x400 ? subnormal : normal;
    return floats_of((magnitude >= 0x7C00 ? normal | 0x7F800000 : finite) | (half & 0x8000) << 16);
  }
  static void store(std::byte* to, Floats values) {
    const Words magnitude = bits_of(values) & 0x7FFFFFFF;
    const Words normal = (magnitude - kExponentShift + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    const Words subnormal = bits_of(floats_of(magnitude) + 0.5F) - 0x3F000000;
    const Words infinity = Words{} + 0x7C00;
    Words half = magnitude < bits_of(Floats{} + 0x1p-14F) ? subnormal : normal;
    half = magnitude >= bits_of(Floats{} + 0x1p16F) ? infinity : half;
    half = values != values ? infinity | 0x200 : half;
    store_bytes(to, __builtin_convertvector(half | ((bits_of(values) >> 16) & 0x8000), Shorts));
  }
#endif
};

}  // namespace
}  // namespace roundel
