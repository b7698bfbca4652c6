#pragma once

#include "backends/shm/peers.h"
#include "base/spin.h"

namespace roundel::shm {

// Keeps ranks that wait for each other off each other's cores. A wake-up often puts two on one
// core, and since they then yield in turns the system leaves them there, at half the speed.
// No thread stays bound, so a rank's other threads and other programs lose nothing.
class Spacing {
 public:
  Spacing(const Peers& peers, bool crowded) : peers_(peers), crowded_(crowded) {}

  // Shows the calling thread's core to the peers.
  void show() const {
    if (const uint32_t core = sys::current_core() + 1; peers_.mine().core.load() != core) {
      peers_.mine().core.store(core);
    }
  }
  // After a wait: moves the calling thread to a free core if a peer shows the same as this rank.
  void step_aside();

 private:
  const Peers& peers_;
  bool crowded_;
  unsigned waits_ = 0;
  Clock::time_point last_move_;
};

}  // namespace roundel::shm
