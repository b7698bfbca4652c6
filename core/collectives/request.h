#pragma once

#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "base/view.h"
#include "kernels/kernels.h"

namespace roundel {

inline constexpr size_t kMaxNameBytes = 4096;
inline constexpr size_t kMaxGroupTensors = 65536;
inline constexpr uint32_t kGlobalSet = 0;

enum class Kind : uint8_t {
  Allreduce,
  Broadcast,
  Allgather,
  Alltoall,
  ReduceScatter,
  // The rest move no data: being matched is all that they do.
  Barrier,
  Join,
  AddSet,
  RemoveSet,
  Leave,
};

struct TensorSpec {
  DType dtype = DType::UInt8;
  DType wire = DType::UInt8;  // Differs from `dtype` under compression.
  // Tells x86-64's long double from Arm's, which has the same size. Travels only with those types.
  uint8_t long_double_digits = std::numeric_limits<long double>::digits;
  Dims shape;
  // The strides of a dense tensor that is not row-major, such as channels_last. Where all members
  // have the same, the tensor is taken in the order of its memory.
  Dims layout;

  size_t wire_bytes() const { return byte_count(wire, shape); }
};

// What a rank tells the others about an operation. `set`, `kind`, `grouped` and `name` say which
// operations pair up; an empty name pairs them in the order of submission.
struct Request {
  uint32_t set = kGlobalSet;  // Never reused within a generation.
  Kind kind = Kind::Barrier;
  bool grouped = false;
  std::string name;
  ReduceOp op = ReduceOp::Sum;
  double prescale = 1;
  double postscale = 1;
  // Broadcast: the root's rank. AddSet, RemoveSet: the set. Leave: whether the job had failed.
  // Barrier: 0, or a `gpu::AllreduceRoute`.
  int64_t subject = 0;
  // 0 for the CPU, and n for the n-th GPU that the rank has used. Unlike a GPU's own number or
  // identity, that is usually equal on all ranks, and equal requests are agreed on faster.
  uint8_t gpu = 0;
  int32_t nccl_version = 0;  // 0 if GPU tensors go through the host.
  // Alltoall: the rows for each member. AddSet, RemoveSet: the ranks. See also `is_dealt`.
  Dims numbers;
  SmallVector<TensorSpec, 1> tensors;

  size_t wire_bytes() const;
  // An allgather or reducescatter in place, on tensors that are dealt out whole: the first
  // `numbers[0]` are the first member's share, and so on.
  bool is_dealt() const {
    return (kind == Kind::Allgather || kind == Kind::ReduceScatter) && !numbers.empty();
  }
  bool keeps_shapes() const { return kind <= Kind::Broadcast || is_dealt(); }
  // Whether its input may travel with the announcement. Adasum takes several exchanges.
  bool may_be_carried() const { return op != ReduceOp::Adasum && gpu == 0 && !is_dealt(); }
  // For messages: "allreduce 'loss'".
  std::string title() const;
};

// Equal requests give equal bytes.
void encode(const Request& request, std::string& bytes);
// Throws if the bytes are not those of a request.
Request decode(std::string_view bytes);

const char* name_of(ReduceOp op);
// "2.27.3"
std::string show_nccl_version(int version);
// As Python prints a tuple.
std::string show(const Dims& dims);

}  // namespace roundel
