#include "backends/stream.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "tests/testing.h"

namespace roundel {
namespace {

// A view of `memory` with its dimensions in random order, with gaps, and some of them reversed.
// `places` receives the index in `memory` of each element, in row-major order.
View random_view(std::mt19937& random, std::vector<float>& memory, std::vector<size_t>& places) {
  View view{.dtype = DType::Float32, .device = {}, .shape = Dims(random() % 5), .strides = {}};
  for (int64_t& extent : view.shape) extent = 1 + (random() % 9);
  std::vector<size_t> order(view.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  Dims strides(view.shape.size());
  int64_t span = 1;
  int64_t origin = 0;
  for (const size_t dim : order) {
    strides[dim] = span * (1 + (random() % 2));
    span = strides[dim] * view.shape[dim];
    if (random() % 4 != 0) continue;
    origin += strides[dim] * (view.shape[dim] - 1);
    strides[dim] = -strides[dim];
  }
  memory.assign(span, -1);
  view.data = reinterpret_cast<std::byte*>(&memory[origin]);
  view.set_strides(strides, sizeof(float));
  for (size_t i = 0; i < element_count(view.shape); ++i) {
    int64_t place = origin;
    for (int64_t dim = std::ssize(strides) - 1, rest = i; dim >= 0; rest /= view.shape[dim--]) {
      place += rest % view.shape[dim] * strides[dim];
    }
    places.push_back(place);
  }
  return view;
}

TEST(a_stream_reads_and_writes_any_layout_in_row_major_order) {
  std::mt19937 random(3);
  const Kernels kernels("auto");
  for (int trial = 0; trial < 300; ++trial) {
    const DType wire = trial % 2 == 0 ? DType::Float32 : DType::Float16;
    const size_t size = info(wire).bytes;
    std::array<std::vector<float>, 3> memory;
    std::array<std::vector<size_t>, 3> places;
    std::array<View, 3> views;
    Stream stream(kernels);
    for (size_t i = 0; i < views.size(); ++i) {
      views[i] = random_view(random, memory[i], places[i]);
      stream.append(views[i], wire);
    }
    const size_t count = stream.size() / size;
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random() % 2000);
    std::vector<std::byte> packed(stream.size());
    kernels.convert(DType::Float32, reinterpret_cast<std::byte*>(values.data()), wire,
                    packed.data(), count);

    const size_t cut = random() % count * size;
    stream.write(cut, stream.size() - cut, &packed[cut]);
    stream.write(0, cut, packed.data());
    size_t next = 0;
    for (size_t i = 0; i < views.size(); ++i) {
      for (const size_t place : places[i]) CHECK(memory[i][place] == values[next++]);
      CHECK(memory[i].size() - std::ranges::count(memory[i], -1) == places[i].size());
    }
    std::vector<std::byte> read_back(stream.size());
    stream.read(0, cut, read_back.data());
    Stream(kernels, read_back.data(), read_back.size()).copy(cut, stream, cut, stream.size() - cut);
    CHECK(read_back == packed);
  }
}

}  // namespace
}  // namespace roundel
