#pragma once

#include <string_view>

#include "base/error.h"
#include "base/group.h"
#include "collectives/task.h"

namespace roundel {

// Fills in `request.tensors` from the views. Floating-point tensors travel as the type that `wire`
// names, unless it is empty.
void describe_tensors(Request& request, const Buffers& buffers, std::string_view wire);

Error unknown_op_error(std::string_view given);

// Throws if this rank's own arguments are wrong, whatever the others may submit. Fills in the
// equal splits of an alltoall that has none.
void check_arguments(Request& request, const Buffers& buffers, const Group& group);

}  // namespace roundel
