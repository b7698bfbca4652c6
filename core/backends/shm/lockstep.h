#pragma once

#include <functional>
#include <vector>

#include "backends/shm/peers.h"
#include "base/group.h"

namespace roundel::shm {

// Keeps the members of a group in step during a transfer. Signals are counted for each pair of
// ranks, and both of a pair send equally many, so overlapping groups share the counters.
class Lockstep {
 public:
  // `while_stuck` runs now and then once a wait has lasted a second, and may throw.
  Lockstep(const Peers& peers, bool crowded, std::function<void()> while_stuck);

  // Waits until the readers of the last transfer have let go of this rank's staging area.
  void begin();
  // Once it returns, each member sees what every member wrote before its own call.
  void step(const Group& group) {
    step(group, [] {});
  }
  // With something to do while the others arrive.
  void step(const Group& group, auto meanwhile) {
    signal(group.ranks);
    meanwhile();
    for (const int rank : group.ranks) await(rank);
  }
  // Tells the members that this rank has read all that it needs, without waiting for them. Needed
  // only if it has touched their memory since the last step.
  void end(const Group& group);

 private:
  void signal(const std::vector<int>& ranks);
  void await(int rank);

  const Peers& peers_;
  bool crowded_;
  std::function<void()> while_stuck_;
  std::vector<uint32_t> sent_;
  std::vector<int> last_readers_;
};

}  // namespace roundel::shm
