#include "backends/shm/spacing.h"

#include <algorithm>

namespace roundel::shm {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kWaitsPerLook = 4;
// The system may have its reasons to move the thread back.
constexpr auto kLeastStay = 20ms;

}  // namespace

void Spacing::step_aside() {
  if (crowded_ || ++waits_ % kWaitsPerLook != 0) return;
  const auto is_taken = [&](int core) {
    for (int rank = 0; rank < peers_.size(); ++rank) {
      if (rank != peers_.rank() && peers_.seat(rank).core.load() == core + 1U) return true;
    }
    return false;
  };
  const int here = sys::current_core();
  if (!is_taken(here) || Clock::now() - last_move_ < kLeastStay) return;
  last_move_ = Clock::now();
  std::vector<int> cores = sys::allowed_cores();
  std::ranges::rotate(cores, std::ranges::upper_bound(cores, here));
  const auto free = std::ranges::find_if_not(cores, is_taken);
  if (free == cores.end()) return;
  // First, or the peer that runs once this thread has gone would follow it.
  peers_.mine().core.store(*free + 1);
  sys::move_to_core(*free);
}

}  // namespace roundel::shm
