#pragma once

#include <span>

#include "backends/backend.h"
#include "collectives/task.h"

namespace roundel {

// Turns matched tasks into calls on a back end.
class Executor {
 public:
  // A `carried` back end holds inputs that were packed by `pack_payload`.
  Executor(const Kernels& kernels, Backend& backend, const Group& group, bool carried)
      : kernels_(kernels), backend_(backend), group_(group), carried_(carried) {}

  // Several tasks must be allreduces of which `can_fuse` holds.
  void run(std::span<const Task* const> tasks);
  // The least of the members' values.
  size_t least(size_t mine);

 private:
  void allreduce(std::span<const Task* const> tasks);
  void broadcast(const Task& task, size_t i);
  void allgather(const Task& task, size_t i);
  void alltoall(const Task& task);
  void reduce_scatter(const Task& task, size_t i);

  bool as_stored(const Task& task, size_t i) const;
  Stream input(const Task& task, size_t i, bool as_stored = false) const;
  Stream new_output(const Task& task, size_t i, int64_t rows) const;
  Reduction reduction(const Request& request, DType wire) const;

  const Kernels& kernels_;
  Backend& backend_;
  const Group& group_;
  bool carried_;
};

bool can_fuse(const Request& first, const Request& second);

// How much of its input a rank has to give the others, and those bytes.
size_t payload_bytes(const Request& request, int rank);
void pack_payload(const Kernels& kernels, const Request& request, const Buffers& buffers,
                  std::byte* payload);

}  // namespace roundel
