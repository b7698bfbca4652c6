#include "collectives/agreement.h"

#include <charconv>
#include <map>
#include <utility>

namespace roundel {
namespace {

std::string text_of(const Dims& dims) { return show(dims); }
std::string text_of(DType dtype) { return info(dtype).name; }
std::string text_of(ReduceOp op) { return name_of(op); }
std::string text_of(const std::string& text) { return text; }
std::string text_of(auto number) {
  std::array<char, 32> text{};  // The shortest form that tells any two doubles apart.
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

class Comparison {
 public:
  Comparison(const Task& task, const Group& group) : task_(task), group_(group) {}

  // Does nothing once a difference has been found, so `read` may rely on earlier comparisons.
  void same(const char* aspect, const char* remedy, auto read, size_t tensor = kWhole) {
    if (error) return;
    const Request& model = task_.request();
    const auto differs = [&](const auto& other) { return other && read(*other) != read(model); };
    if (std::ranges::none_of(task_.requests, differs)) return;

    std::map<std::string, std::vector<int>> ranks_with;
    for (int member = 0; member < group_.size(); ++member) {
      if (const auto& request = task_.requests[member]) {
        ranks_with[text_of(read(*request))].push_back(group_.ranks[member]);
      }
    }
    std::string values;
    for (const auto& [value, ranks] : ranks_with) {
      values += concat(values.empty() ? "" : "; ", value, " on ", show_ranks(ranks));
    }
    const std::string which = model.grouped && tensor != kWhole ? concat(", tensor ", tensor) : "";
    error.emplace(ErrorKind::Mismatch, model.title(), which, ": the ranks disagree on the ", aspect,
                  ": ", values, ". ", remedy);
  }

  std::optional<Error> error;

 private:
  static constexpr size_t kWhole = SIZE_MAX;
  const Task& task_;
  const Group& group_;
};

void compare_tensor(Comparison& compare, const Request& model, size_t i) {
  compare.same(
      "type", "Convert the tensor to one type on every rank.",
      [i](const Request& r) { return r.tensors[i].dtype; }, i);
  compare.same(
      "bits of precision in a longdouble",
      "Their processors store it differently. Convert the tensor to float64 or complex128.",
      [i](const Request& r) { return int{r.tensors[i].long_double_digits}; }, i);
  compare.same(
      "compressed type", "Pass the same compression on every rank.",
      [i](const Request& r) { return r.tensors[i].wire; }, i);
  if (model.kind != Kind::ReduceScatter && !model.keeps_shapes()) {
    compare.same(
        "shape of a row", "Only the first dimension may differ.",
        [i](const Request& r) {
          return Dims(r.tensors[i].shape.begin() + 1, r.tensors[i].shape.end());
        },
        i);
  } else {
    compare.same(
        "shape",
        "Build the same model on every rank, or use allgather if the first dimension is "
        "meant to differ.",
        [i](const Request& r) -> const Dims& { return r.tensors[i].shape; }, i);
  }
}

}  // namespace

std::string show_ranks(const std::vector<int>& ranks) {
  return concat(ranks.size() == 1 ? "rank " : "ranks ", list_of(ranks));
}

std::optional<Error> find_mismatch(const Task& task, const Group& group) {
  const Request& model = task.request();
  std::vector<int> joined;
  bool identical = true;
  for (int member = 0; member < group.size(); ++member) {
    const Request* request = task.requests[member].get();
    if (request == nullptr) joined.push_back(group.ranks[member]);
    identical = identical && (request == nullptr || request == &model);
  }
  if (!joined.empty() && model.kind != Kind::Allreduce && model.kind != Kind::Barrier) {
    return Error(ErrorKind::Mismatch, model.title(), ": join() was called by ", show_ranks(joined),
                 ", and a joined rank takes part only in allreduce and barrier. Move this call "
                 "after join().");
  }
  if (identical) return std::nullopt;

  constexpr const char* kPassSame = "Pass the same value on every rank.";
  Comparison compare(task, group);
  if (model.kind >= Kind::AddSet) {
    compare.same("set's ranks", kPassSame, [](const Request& r) { return r.numbers; });
  }
  if (model.kind == Kind::Allgather || model.kind == Kind::ReduceScatter) {
    compare.same("shares", "Make the same call, on the same tensors, on every rank.",
                 [](const Request& r) { return r.numbers; });
  }
  compare.same(model.kind == Kind::Broadcast ? "root_rank" : "set", kPassSame,
               [](const Request& r) { return r.subject; });
  compare.same("op", kPassSame, [](const Request& r) { return r.op; });
  compare.same("prescale_factor", kPassSame, [](const Request& r) { return r.prescale; });
  compare.same("postscale_factor", kPassSame, [](const Request& r) { return r.postscale; });
  compare.same("number of tensors", "Pass the same tensors, in the same order, on every rank.",
               [](const Request& r) { return r.tensors.size(); });
  compare.same("device", "Move the tensor to a GPU on every rank, or on none.",
               [](const Request& r) { return std::string(r.gpu != 0 ? "GPU" : "CPU"); });
  compare.same("version of NCCL",
               "Install the same on every host, or set ROUNDEL_GPU_BACKEND=host for all ranks.",
               [](const Request& r) { return show_nccl_version(r.nccl_version); });
  for (size_t i = 0; i < model.tensors.size(); ++i) compare_tensor(compare, model, i);
  return compare.error;
}

}  // namespace roundel
