#include "backends/shm/lockstep.h"

#include "base/spin.h"

namespace roundel::shm {

using namespace std::chrono_literals;

Lockstep::Lockstep(const Peers& peers, bool crowded, std::function<void()> while_stuck)
    : peers_(peers), crowded_(crowded), while_stuck_(std::move(while_stuck)), sent_(peers.size()) {}

void Lockstep::begin() {
  for (const int rank : last_readers_) await(rank);
  last_readers_.clear();
}

void Lockstep::end(const Group& group) {
  signal(group.ranks);
  last_readers_ = group.ranks;
}

void Lockstep::signal(const std::vector<int>& ranks) {
  const int me = peers_.rank();
  for (const int rank : ranks) {
    if (rank == me) continue;
    // Sequentially consistent, like the sleeper's two accesses: one of us sees the other.
    peers_.mine().signals[rank].store(++sent_[rank]);
    if (static_cast<int>(peers_.seat(rank).sleeps_for.load()) == me + 1) {
      peers_.ring(rank, Bell::Transfer);
    }
  }
}

void Lockstep::await(int rank) {
  if (rank == peers_.rank()) return;
  const std::atomic<uint32_t>& received = peers_.seat(rank).signals[peers_.rank()];
  // By difference, because the counters wrap and the peer may be ahead.
  const auto arrived = [&] { return static_cast<int32_t>(received.load() - sent_[rank]) >= 0; };
  if (spin_until(crowded_, arrived)) return;

  const auto start = Clock::now();
  peers_.mine().sleeps_for.store(rank + 1);
  while (true) {
    const uint32_t ticket = peers_.ticket(Bell::Transfer);
    // Read first: a rank that signalled and then died has still done its part.
    const bool gone = !peers_.running(rank);
    if (arrived()) break;
    if (gone || !peers_.running(peers_.rank())) throw peers_.first_cause();
    peers_.sleep(Bell::Transfer, ticket, 50ms);
    if (Clock::now() - start > 1s) while_stuck_();
  }
  peers_.mine().sleeps_for.store(0);
}

}  // namespace roundel::shm
