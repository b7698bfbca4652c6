#pragma once

#include <string>

namespace roundel::graph {

// Registers the ops RoundelCollective and RoundelQuery, once, with the TensorFlow that the loaded
// `library` belongs to.
void register_tensorflow_ops(const std::string& library);

}  // namespace roundel::graph
