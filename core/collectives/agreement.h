#pragma once

#include <optional>

#include "base/error.h"
#include "base/group.h"
#include "collectives/task.h"

namespace roundel {

// The first way in which the members' requests do not fit together. Depends on the requests
// alone, so every member reaches the same verdict in the same words.
std::optional<Error> find_mismatch(const Task& task, const Group& group);

// "rank 1" or "ranks 0, 2"
std::string show_ranks(const std::vector<int>& ranks);

}  // namespace roundel
