#pragma once

#include <optional>

#include "base/group.h"
#include "collectives/task.h"

namespace roundel {

// Fills in `request.tensors` from the views. Floating-point tensors travel as `wire`, if given.
void describe_tensors(Request& request, const Buffers& buffers, std::optional<DType> wire);

// Throws if this rank's own arguments are wrong, whatever the others may submit. Fills in the
// equal splits of an alltoall that has none.
void check_arguments(Request& request, const Buffers& buffers, const Group& group);

}  // namespace roundel
