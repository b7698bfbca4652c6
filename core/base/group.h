#pragma once

#include <algorithm>
#include <vector>

namespace roundel {

// The members of a process set. A "member" is an index into `ranks`; a "rank" is global.
struct Group {
  std::vector<int> ranks;  // Ascending.
  int me = -1;             // This process's member index, or -1 outside the set.

  int size() const { return static_cast<int>(ranks.size()); }

  int member_of(int rank) const {
    const auto found = std::ranges::lower_bound(ranks, rank);
    return found != ranks.end() && *found == rank ? static_cast<int>(found - ranks.begin()) : -1;
  }
};

}  // namespace roundel
