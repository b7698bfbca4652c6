#pragma once

#include "backends/backend.h"
#include "collectives/task.h"

namespace roundel {

// Combines tensor `i` of an allreduce as a binary tree over the members: (0, 1), (2, 3) and so
// on, then neighbouring pairs. One without a partner goes up a level as it is.
void adasum(const Kernels& kernels, Backend& backend, const Group& group, const Task& task,
            size_t i);

}  // namespace roundel
