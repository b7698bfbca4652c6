#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "collectives/request.h"

namespace roundel {

// This rank's memory for one operation.
struct Buffers {
  SmallVector<View, 1> inputs;
  // Allreduce and broadcast: one for each input, or none to work in place. The other
  // collectives fill this in after matching, with memory from `allocate`, which `owned` holds.
  SmallVector<View, 1> outputs;
  std::function<std::shared_ptr<std::byte>(DType, const Dims&)> allocate;
  SmallVector<std::shared_ptr<std::byte>, 1> owned;
  Dims received_rows;  // Allgather, alltoall: from each member, tensor by tensor.

  const View& destination(size_t i) const { return i < outputs.size() ? outputs[i] : inputs[i]; }
};

// An operation that all members have submitted.
struct Task {
  // By member; null for one that joined.
  SmallVector<std::shared_ptr<const Request>, 4> requests;
  Buffers* buffers = nullptr;  // Null if this member joined.

  // For what all members have in common.
  const Request& request() const {
    size_t member = 0;
    while (!requests[member]) ++member;
    return *requests[member];
  }
};

}  // namespace roundel
