#include "backends/shm/path_choice.h"

#include <random>

#include "tests/testing.h"

namespace roundel {
namespace {

TEST(the_faster_path_is_found_and_followed_through_noise) {
  std::mt19937 random(7);
  shm::PathChoice choice;
  for (const bool direct_wins : {false, true, false}) {
    int right = 0;
    for (int turn = 0; turn < 2000; ++turn) {
      const bool direct = choice.prefers_direct();
      const double noise = random() % 10 == 0 ? 20 : 1;
      choice.record(direct, noise * (direct == direct_wins ? 1 : 1.5));
      right += direct == direct_wins ? 1 : 0;
    }
    CHECK(right > 1800);
  }
}

TEST(an_unlucky_first_trial_is_soon_forgotten) {
  shm::PathChoice choice;
  int staged = 0;
  for (int turn = 0; turn < 64; ++turn) {
    const bool direct = choice.prefers_direct();
    staged += direct ? 0 : 1;
    choice.record(direct, direct ? 3 : staged <= 3 ? 10 : 1);
  }
  CHECK(staged > 40);
}

}  // namespace
}  // namespace roundel
