#include "base/view.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

namespace roundel {
namespace {

// A constant `Size` turns each memcpy into one move; 0 stands for any other size.
template <size_t Size>
void copy_each(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step,
               int64_t count, size_t size) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + (i * to_step), from + (i * from_step), Size != 0 ? Size : size);
  }
}

void copy_row(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step,
              int64_t count, int64_t size) {
  if (to_step == size && from_step == size) {
    std::memcpy(to, from, count * size);
    return;
  }
  switch (size) {
    case 1:
      return copy_each<1>(to, to_step, from, from_step, count, size);
    case 2:
      return copy_each<2>(to, to_step, from, from_step, count, size);
    case 4:
      return copy_each<4>(to, to_step, from, from_step, count, size);
    case 8:
      return copy_each<8>(to, to_step, from, from_step, count, size);
    default:
      return copy_each<0>(to, to_step, from, from_step, count, size);
  }
}

// Calls `visit(address, step, count)` for each stretch along the innermost long dimension.
template <class Visit>
void for_each_row(const View& view, size_t first, size_t count, Visit visit) {
  size_t inner = view.shape.size() - 1;
  while (inner > 0 && view.shape[inner] == 1) --inner;
  Dims index(inner + 1);
  int64_t offset = 0;
  auto rest = static_cast<int64_t>(first);
  for (size_t dim = inner + 1; dim-- > 0;) {
    index[dim] = rest % view.shape[dim];
    rest /= view.shape[dim];
    offset += index[dim] * view.strides[dim];
  }
  for (auto left = static_cast<int64_t>(count); left > 0;) {
    const int64_t run = std::min(left, view.shape[inner] - index[inner]);
    visit(view.data + offset, view.strides[inner], run);
    left -= run;
    index[inner] += run;
    offset += run * view.strides[inner];
    for (size_t dim = inner; dim > 0 && index[dim] == view.shape[dim]; --dim) {
      offset += view.strides[dim - 1] - (view.shape[dim] * view.strides[dim]);
      index[dim] = 0;
      ++index[dim - 1];
    }
  }
}

// The stride and extent of each dimension longer than one, from the shortest stride up.
std::vector<std::pair<int64_t, int64_t>> by_stride(const View& view) {
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (size_t dim = 0; dim < view.strides.size(); ++dim) {
    if (view.shape[dim] > 1) dims.emplace_back(view.strides[dim], view.shape[dim]);
  }
  std::ranges::sort(dims, {}, [](const auto& dim) { return std::abs(dim.first); });
  return dims;
}

}  // namespace

void View::set_strides(std::span<const int64_t> given, int64_t unit) {
  strides.clear();
  auto expected = static_cast<int64_t>(info(dtype).bytes);
  bool row_major = true;
  for (size_t dim = shape.size(); dim-- > 0;) {
    row_major = row_major && (shape[dim] == 1 || given[dim] * unit == expected);
    expected *= shape[dim];
  }
  if (row_major || expected == 0) return;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    strides.push_back(shape[dim] == 1 ? 0 : given[dim] * unit);
  }
}

bool View::dense() const {
  auto expected = static_cast<int64_t>(info(dtype).bytes);
  for (const auto& [stride, extent] : by_stride(*this)) {
    if (stride != expected) return false;
    expected *= extent;
  }
  return true;
}

bool View::may_overlap() const {
  auto covered = static_cast<int64_t>(info(dtype).bytes);
  for (const auto& [stride, extent] : by_stride(*this)) {
    if (std::abs(stride) < covered) return true;
    covered += std::abs(stride) * (extent - 1);
  }
  return false;
}

void pack(const View& view, size_t first, size_t count, std::byte* packed) {
  const auto size = static_cast<int64_t>(info(view.dtype).bytes);
  for_each_row(view, first, count, [&](const std::byte* row, int64_t step, int64_t run) {
    copy_row(packed, size, row, step, run, size);
    packed += run * size;
  });
}

void unpack(const View& view, size_t first, size_t count, const std::byte* packed) {
  const auto size = static_cast<int64_t>(info(view.dtype).bytes);
  for_each_row(view, first, count, [&](std::byte* row, int64_t step, int64_t run) {
    copy_row(row, step, packed, size, run, size);
    packed += run * size;
  });
}

}  // namespace roundel
