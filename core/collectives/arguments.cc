#include "collectives/arguments.h"

#include <cmath>
#include <numeric>

#include "backends/backend.h"
#include "base/error.h"

namespace roundel {
namespace {

template <class... Parts>
[[noreturn]] void refuse(const Request& request, const Parts&... parts) {
  throw Error(ErrorKind::Invalid, request.title(), ": ", parts...);
}

bool is_defined(const Request& request, DType dtype) {
  const ReduceOp op = request.op;
  if (op == ReduceOp::Adasum) return is_common_float(dtype);
  if (dtype == DType::Bool) return op != ReduceOp::Average;
  if (info(dtype).family != Family::Complex) return !is_float8(dtype);
  return op == ReduceOp::Sum || op == ReduceOp::Average ||
         (op == ReduceOp::Product && dtype != DType::Complex32);
}

void check_reduction(const Request& request) {
  if (!std::isfinite(request.prescale) || !std::isfinite(request.postscale)) {
    refuse(request, "prescale_factor and postscale_factor must be finite, not ", request.prescale,
           " and ", request.postscale, ".");
  }
  if (request.kind == Kind::ReduceScatter && request.op == ReduceOp::Adasum) {
    throw Error(ErrorKind::Internal, request.title(),
                ": Adasum needs whole tensors. Use allreduce, or another op.");
  }
  for (const TensorSpec& tensor : request.tensors) {
    if (!is_defined(request, tensor.dtype)) {
      refuse(request, name_of(request.op), " is not defined for ", info(tensor.dtype).name,
             ". Convert the tensor first, or pass another op.");
    }
    if (tensor.dtype == DType::Bool && (request.prescale != 1 || request.postscale != 1)) {
      refuse(request, "a bool tensor cannot be scaled. Convert it to a number first.");
    }
  }
}

void check_splits(Request& request, int members) {
  const int64_t rows = request.tensors[0].shape[0];
  Dims& splits = request.numbers;
  if (splits.empty()) {
    if (rows % members != 0) {
      refuse(request, rows, " rows cannot be divided equally among ", members,
             " ranks. Pass splits.");
    }
    splits = split_evenly(rows, members);
  }
  if (std::ssize(splits) != members) {
    refuse(request, "splits has ", splits.size(), " entries, but needs one for each of the ",
           members, " ranks.");
  }
  int64_t left = rows;
  for (const int64_t split : splits) {
    if (split < 0 || split > left) {
      refuse(request, "splits ", show(splits), " must not be negative, or add up to more than the ",
             rows, " rows of the tensor.");
    }
    left -= split;
  }
}

void check_deal(const Request& request, const Buffers& buffers, int members) {
  const Dims& counts = request.numbers;
  if (std::ssize(counts) != members || std::ranges::min(counts) < 0 || !buffers.outputs.empty() ||
      std::reduce(counts.begin(), counts.end()) != std::ssize(request.tensors)) {
    refuse(request, "the shares ", show(counts), " do not deal its tensors out to ", members,
           " ranks.");
  }
  for (const TensorSpec& tensor : request.tensors) {
    if (tensor.wire != request.tensors[0].wire) refuse(request, "its tensors differ in type.");
  }
}

// A transfer reads some chunks after it has written others, so they would be reduced twice.
void check_distinct(const Request& request, const Buffers& buffers) {
  // Of a view with gaps only the first element counts, since such views may interleave.
  std::vector<std::pair<const std::byte*, const std::byte*>> ranges;
  for (const View& view : buffers.inputs) {
    const size_t count = element_count(view.shape);
    const size_t bytes = (view.dense() ? count : 1) * info(view.dtype).bytes;
    if (count > 0) ranges.emplace_back(view.data, view.data + bytes);
  }
  std::ranges::sort(ranges);
  const auto overlap = [](const auto& a, const auto& b) { return b.first < a.second; };
  if (std::ranges::adjacent_find(ranges, overlap) != ranges.end()) {
    refuse(request, "two tensors of the group share their memory. Pass each part only once.");
  }
}

std::string show_device(const Device& device) {
  return device.is_gpu() ? concat("GPU ", device.index) : "the CPU";
}

void check_device(const Request& request, const View& view, const Device& first) {
  if (view.device.type != Device::kCpu && !view.device.is_gpu()) {
    refuse(request, "the tensor is on a device of DLPack type ", view.device.type,
           ". Move it to the CPU or to an NVIDIA GPU first.");
  }
  if (view.device != first) {
    throw Error(ErrorKind::Internal, request.title(), ": the tensors are on ", show_device(first),
                " and on ", show_device(view.device), ". Make one group for each device.");
  }
  if (!view.device.is_gpu()) return;
  const DTypeInfo& type = info(view.dtype);
  if (is_long_double(view.dtype)) refuse(request, "a GPU has no ", type.name, ".");
  const size_t number_bytes = type.bytes / (type.family == Family::Complex ? 2 : 1);
  auto bits = reinterpret_cast<uintptr_t>(view.data);
  for (const int64_t stride : view.strides) bits |= stride;
  if (bits % number_bytes != 0 && element_count(view.shape) > 0) {
    refuse(request, "the tensor's elements are not aligned in the GPU's memory. Copy it first.");
  }
}

void check_views(const Request& request, const Buffers& buffers) {
  const bool same_shape_out = request.keeps_shapes();
  if (!buffers.outputs.empty() &&
      (!same_shape_out || buffers.outputs.size() != buffers.inputs.size())) {
    refuse(request, "the outputs do not pair up with the inputs.");
  }
  for (size_t i = 0; i < buffers.inputs.size(); ++i) {
    const View& in = buffers.inputs[i];
    const View& out = buffers.destination(i);
    check_device(request, in, buffers.inputs[0].device);
    check_device(request, out, in.device);
    if (out.dtype != in.dtype || out.shape != in.shape) {
      refuse(request, "the output's type or shape differs from the input's.");
    }
    if (same_shape_out && out.may_overlap()) {
      refuse(request,
             "several elements of the tensor share one place in memory, so it cannot "
             "be written. Clone it, or use the form that returns a new tensor.");
    }
    if (!same_shape_out && in.shape.empty()) {
      throw Error(ErrorKind::NoRows, request.title(),
                  ": a 0-d tensor has no rows. Reshape it to (1,) first.");
    }
  }
}

}  // namespace

Error unknown_op_error(std::string_view given) {
  return Error(ErrorKind::Invalid,
               "op must be Roundel's Average, Sum, Adasum, Min, Max or Product, not ", given, ".");
}

void describe_tensors(Request& request, const Buffers& buffers, std::string_view wire) {
  request.tensors.clear();
  request.tensors.reserve(buffers.inputs.size());
  for (size_t i = 0; i < buffers.inputs.size(); ++i) {
    const View& in = buffers.inputs[i];
    const View& out = buffers.destination(i);
    const bool as_stored =
        request.keeps_shapes() && !in.strides.empty() && in.strides == out.strides && in.dense();
    const bool narrowed = !wire.empty() && is_common_float(in.dtype);
    request.tensors.push_back({.dtype = in.dtype,
                               .wire = narrowed ? dtype_named(wire) : in.dtype,
                               .shape = in.shape,
                               .layout = as_stored ? in.strides : Dims()});
  }
}

void check_arguments(Request& request, const Buffers& buffers, const Group& group) {
  if (request.name.size() > kMaxNameBytes) {
    throw Error(ErrorKind::Invalid, "an operation's name has ", request.name.size(),
                " bytes, and the limit is ", kMaxNameBytes, ". Use a shorter one.");
  }
  if (request.tensors.size() > kMaxGroupTensors) {
    refuse(request, "the group has ", request.tensors.size(), " tensors, and the limit is ",
           kMaxGroupTensors, ". Split it.");
  }
  if (group.me < 0) {
    refuse(request, "this rank is not in the process set of ranks ", list_of(group.ranks),
           ". Call it only where process_set.included() is true.");
  }
  if (request.kind >= Kind::Barrier) return;
  if (!request.grouped && request.tensors.size() != 1) refuse(request, "it takes one tensor.");
  check_views(request, buffers);
  if (request.is_dealt()) check_deal(request, buffers, group.size());
  if (request.grouped && buffers.outputs.empty() &&
      (request.kind == Kind::Allreduce || request.is_dealt()))
    check_distinct(request, buffers);
  if (request.kind == Kind::Allreduce || request.kind == Kind::ReduceScatter) {
    check_reduction(request);
  } else if (request.kind == Kind::Alltoall) {
    check_splits(request, group.size());
  } else if (request.kind == Kind::Broadcast &&
             !std::ranges::binary_search(group.ranks, request.subject)) {
    refuse(request, "root_rank is ", request.subject, ", but must be one of the ranks ",
           list_of(group.ranks), ".");
  }
}

}  // namespace roundel
