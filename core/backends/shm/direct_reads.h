#pragma once

#include <optional>
#include <vector>

#include "backends/shm/peers.h"
#include "base/group.h"

namespace roundel::shm {

enum class SingleCopy : uint8_t { Auto, On, Off };

// Copies straight out of a peer's own memory, where the system allows it. It never writes there.
class DirectReads {
 public:
  DirectReads(const Peers& peers, SingleCopy setting, std::vector<int> pids, int launcher_pid);

  // Whether this rank can read all the other members, whose engines must have started.
  bool reaches(const Group& group);
  bool is_forced() const { return setting_ == SingleCopy::On; }
  void read(int rank, uintptr_t from, std::byte* to, size_t bytes) const;

 private:
  bool probe(int rank);

  const Peers& peers_;
  SingleCopy setting_;
  std::vector<int> pids_;
  std::vector<bool> proven_;
};

}  // namespace roundel::shm
