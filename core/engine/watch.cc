#include "engine/watch.h"

namespace roundel {

Watch::Watch(shm::Peers& peers, std::span<const int> life_fds, double peer_timeout,
             std::function<bool()> on_tick)
    : peers_(peers),
      peer_timeout_(peer_timeout),
      on_tick_(std::move(on_tick)),
      pulses_(peers.size()) {
  for (int rank = 0; rank < peers.size(); ++rank) {
    descriptors_.push_back(rank == peers.rank() ? sys::Descriptor(-1)
                                                : sys::Descriptor::copy_of(life_fds[rank]));
  }
  descriptors_.push_back(sys::Descriptor::flag());
  thread_ = sys::start_thread("roundel-watch", [this] { run(); });
}

void Watch::stop() {
  if (!thread_.joinable()) return;
  descriptors_.back().raise();
  thread_.join();
  close_descriptors();
}

void Watch::close_descriptors() {
  for (sys::Descriptor& descriptor : descriptors_) descriptor.close();
}

void Watch::run() {
  const auto tick =
      std::chrono::duration_cast<sys::Duration>(std::chrono::duration<double>(kTickSeconds));
  while (true) {
    const std::vector<size_t> readable = sys::wait_readable(descriptors_, tick);
    for (const size_t index : readable) {
      const auto rank = static_cast<int>(index);
      if (rank == peers_.size()) return;
      if (peers_.running(rank)) peers_.report_failed(rank, shm::lost(rank));
      descriptors_[index].close();
    }
    if (!readable.empty()) continue;
    peers_.mine().pulse.fetch_add(1, std::memory_order_relaxed);
    if (on_tick_() && peer_timeout_ > 0) take_pulses();
  }
}

// Time is counted in this thread's own ticks, so a job that is suspended as a whole (Ctrl-Z)
// blames nobody when it resumes.
void Watch::take_pulses() {
  for (int rank = 0; rank < peers_.size(); ++rank) {
    Pulse& pulse = pulses_[rank];
    const uint32_t now = peers_.seat(rank).pulse.load(std::memory_order_relaxed);
    pulse.silent_ticks = std::exchange(pulse.last, now) == now ? pulse.silent_ticks + 1 : 0;
    // One tick of grace, because the two ranks' ticks drift against each other.
    if ((pulse.silent_ticks - 1) * kTickSeconds < peer_timeout_ || !peers_.running(rank)) continue;
    peers_.report_failed(rank, Error(ErrorKind::PeerLost, "rank ", rank,
                                     " is frozen: its process has not run for ", peer_timeout_,
                                     " s. If it was stopped on purpose, as by a debugger, set "
                                     "ROUNDEL_PEER_TIMEOUT_SECONDS=0."));
  }
}

}  // namespace roundel
