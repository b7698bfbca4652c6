#pragma once

#include <algorithm>
#include <array>

namespace roundel::shm {

// Learns whether one kind and size of transfer is faster when read directly or when staged. That
// turns on page sizes and on which caches the cores share, and either can win threefold.
class PathChoice {
 public:
  bool prefers_direct() {
    // The other path gets a few turns in a row now and then, since its first finds cold caches.
    // At first that is often, so that one unlucky trial does not decide for long.
    if (turn_ == gap_ + kTrial) {
      turn_ = 0;
      gap_ = std::min(2 * gap_, kLongestGap);
    }
    if (turn_ <= gap_) favourite_ = cost_[1] <= cost_[0] || cost_[0] == 0;
    return turn_++ < gap_ ? favourite_ : !favourite_;
  }

  // An estimate falls at once and rises slowly, because noise only ever adds time.
  void record(bool direct, double seconds_per_byte) {
    double& cost = cost_[direct ? 1 : 0];
    cost = cost == 0 ? seconds_per_byte : std::min(seconds_per_byte, cost * kRise);
  }

 private:
  static constexpr unsigned kLongestGap = 256;
  static constexpr unsigned kTrial = 3;
  static constexpr double kRise = 1.05;

  std::array<double, 2> cost_{};  // Staged and direct; 0 until measured.
  unsigned turn_ = 0;
  unsigned gap_ = kTrial;
  bool favourite_ = true;
};

}  // namespace roundel::shm
