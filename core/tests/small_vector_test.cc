#include "base/small_vector.h"

#include <random>
#include <vector>

#include "tests/testing.h"

namespace roundel {
namespace {

// Long strings, so that AddressSanitizer sees an element that is leaked or destroyed twice.
TEST(a_small_vector_behaves_like_a_vector) {
  using Small = SmallVector<std::string, 2>;
  std::mt19937 random(6);
  Small small;
  std::vector<std::string> plain;
  for (int step = 0; step < 5000; ++step) {
    const size_t count = random() % 6;
    switch (random() % 6) {
      case 0:
        small.resize(count), plain.resize(count);
        break;
      case 1:
        small = Small(small);
        break;
      case 2:
        small = Small(std::move(small));
        break;
      case 3:
        small = Small(plain.begin(), plain.end());
        break;
      default:
        plain.push_back(plain.empty() ? std::string(40, 'x') + std::to_string(step) : plain[0]);
        small.push_back(small.empty() ? plain.back() : small[0]);
    }
    CHECK(std::ranges::equal(small, plain));
  }
}

}  // namespace
}  // namespace roundel
