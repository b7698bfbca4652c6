#include "collectives/request.h"

#include <cstring>
#include <type_traits>

#include "base/error.h"

namespace roundel {
namespace {

// The one list of fields, for writing and for reading.
template <class Archive, class R>
void transfer(Archive& archive, R& request) {
  archive.values(request.set, request.kind, request.grouped, request.op, request.prescale,
                 request.postscale, request.subject, request.gpu, request.nccl_version);
  archive.array(request.name);
  archive.array(request.numbers);
  archive.length(request.tensors);
  for (auto& tensor : request.tensors) {
    archive.values(tensor.dtype, tensor.wire);
    if (is_long_double(tensor.dtype)) archive.values(tensor.long_double_digits);
    archive.array(tensor.shape);
    archive.array(tensor.layout);
  }
}

struct Writer {
  std::string& bytes;

  void raw(const void* data, size_t size) { bytes.append(static_cast<const char*>(data), size); }
  void values(const auto&... value) {
    std::array<char, (sizeof value + ...)> packed;  // One append is much faster than several.
    char* next = packed.data();
    ((std::memcpy(next, &value, sizeof value), next += sizeof value), ...);
    raw(packed.data(), packed.size());
  }
  void length(const auto& items) { values(static_cast<uint32_t>(items.size())); }
  void array(const auto& items) {
    length(items);
    if (!items.empty()) raw(items.data(), items.size() * sizeof items[0]);
  }
};

struct Reader {
  std::string_view rest;

  void need(size_t size) const {
    if (size > rest.size()) throw Error(ErrorKind::Internal, "a request is cut short");
  }
  void raw(void* data, size_t size) {
    need(size);
    std::memcpy(data, rest.data(), size);
    rest.remove_prefix(size);
  }
  void value(auto& value) { raw(&value, sizeof value); }
  void value(bool& flag) {
    uint8_t byte = 0;
    value(byte);
    flag = byte != 0;
  }
  void values(auto&... each) { (value(each), ...); }
  void length(auto& items) {
    uint32_t count = 0;
    values(count);
    need(count * std::min<size_t>(sizeof items[0], 8));
    items.resize(count);
  }
  void array(auto& items) {
    length(items);
    if (!items.empty()) raw(items.data(), items.size() * sizeof items[0]);
  }
};

// Whether no later arithmetic on its sizes can overflow, and every table has an entry for it.
bool is_well_formed(const Request& request) {
  if (request.kind > Kind::Leave || request.op > ReduceOp::Product) return false;
  const size_t count = request.tensors.size();
  if (request.kind >= Kind::Barrier) return count == 0 && request.gpu == 0;
  if (count != 1 && (!request.grouped || request.kind == Kind::Alltoall)) return false;
  constexpr double kMostBytes = 0x1p62;
  double bytes = 0;
  for (const TensorSpec& tensor : request.tensors) {
    if (static_cast<size_t>(std::max(tensor.dtype, tensor.wire)) >= kDTypes.size()) return false;
    if (!request.keeps_shapes() && tensor.shape.empty()) return false;
    auto size = static_cast<double>(info(tensor.wire).bytes);
    for (const int64_t extent : tensor.shape) {
      if (extent < 0) return false;
      size *= static_cast<double>(extent);
    }
    bytes += size;
  }
  return bytes < kMostBytes;
}

}  // namespace

size_t Request::wire_bytes() const {
  size_t bytes = 0;
  for (const TensorSpec& tensor : tensors) bytes += tensor.wire_bytes();
  return bytes;
}

std::string Request::title() const {
  constexpr std::array kNames{"allreduce",          "broadcast", "allgather", "alltoall",
                              "reducescatter",      "barrier",   "join",      "add_process_set",
                              "remove_process_set", "shutdown"};
  const std::string call = concat(grouped ? "grouped_" : "", kNames[static_cast<size_t>(kind)]);
  if (!name.empty()) return concat(call, " '", name, "'");
  return kind >= Kind::Barrier ? call : concat(call, " (unnamed)");
}

void encode(const Request& request, std::string& bytes) {
  bytes.clear();
  Writer writer{bytes};
  transfer(writer, request);
}

Request decode(std::string_view bytes) {
  Request request;
  Reader reader{bytes};
  transfer(reader, request);
  if (!reader.rest.empty() || !is_well_formed(request)) {
    throw Error(ErrorKind::Internal, "a request describes no possible operation");
  }
  return request;
}

const char* name_of(ReduceOp op) {
  constexpr std::array kNames{"Average", "Sum", "Adasum", "Min", "Max", "Product"};
  return kNames[static_cast<size_t>(op)];
}

// The code had one digit less before 2.9.
std::string show_nccl_version(int version) {
  if (version <= 0) return "none";
  const int major = version < 10000 ? 1000 : 10000;
  return concat(version / major, ".", version % major / 100, ".", version % 100);
}

std::string show(const Dims& dims) {
  return concat("(", list_of(dims), dims.size() == 1 ? ",)" : ")");
}

}  // namespace roundel
