#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/error.h"

namespace roundel {

enum class DType : uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  LongDouble,
  Complex32,
  Complex64,
  Complex128,
  ComplexLong,
  Float8E4M3,
  Float8E4M3UZ,
  Float8E5M2,
  Float8E5M2UZ,
  Float8E8M0,
};

// DLPack's type codes, which also sort the types into families.
enum class Family : uint8_t {
  Int = 0,
  UInt = 1,
  Float = 2,
  BFloat = 4,
  Complex = 5,
  Bool = 6,
  E4M3 = 10,
  E4M3UZ = 11,
  E5M2 = 12,
  E5M2UZ = 13,
  E8M0 = 14,
};

struct DTypeInfo {
  const char* name;
  Family family;
  size_t bytes;
};

inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", Family::Bool, 1},           {"int8", Family::Int, 1},
    {"int16", Family::Int, 2},           {"int32", Family::Int, 4},
    {"int64", Family::Int, 8},           {"uint8", Family::UInt, 1},
    {"uint16", Family::UInt, 2},         {"uint32", Family::UInt, 4},
    {"uint64", Family::UInt, 8},         {"float16", Family::Float, 2},
    {"bfloat16", Family::BFloat, 2},     {"float32", Family::Float, 4},
    {"float64", Family::Float, 8},       {"longdouble", Family::Float, sizeof(long double)},
    {"complex32", Family::Complex, 4},   {"complex64", Family::Complex, 8},
    {"complex128", Family::Complex, 16}, {"clongdouble", Family::Complex, 2 * sizeof(long double)},
    {"float8_e4m3fn", Family::E4M3, 1},  {"float8_e4m3fnuz", Family::E4M3UZ, 1},
    {"float8_e5m2", Family::E5M2, 1},    {"float8_e5m2fnuz", Family::E5M2UZ, 1},
    {"float8_e8m0fnu", Family::E8M0, 1},
});

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

constexpr std::optional<DType> find_dtype(Family family, size_t bytes) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].family == family && kDTypes[i].bytes == bytes) return static_cast<DType>(i);
  }
  return std::nullopt;
}

inline DType dtype_named(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (name == kDTypes[i].name) return static_cast<DType>(i);
  }
  throw Error(ErrorKind::Invalid, "the type ", name,
              " is not supported. Convert the array to numbers, or send it with broadcast_object "
              "or allgather_object.");
}

// The types between which the kernels convert.
constexpr bool is_common_float(DType dtype) {
  return dtype >= DType::Float16 && dtype <= DType::Float64;
}

constexpr bool is_long_double(DType dtype) {
  return dtype == DType::LongDouble || dtype == DType::ComplexLong;
}

constexpr bool is_float8(DType dtype) { return dtype >= DType::Float8E4M3; }

}  // namespace roundel
