// The module `roundel._core`. Its Python types are in src/roundel/_core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "collectives/arguments.h"
#include "python/session.h"

namespace roundel::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

// Memory that the engine allocated for a result.
struct Output {
  View view;
  std::shared_ptr<std::byte> memory;

  nb::dict as_bytes_interface() const {
    nb::dict interface;
    interface["version"] = 3;
    interface["typestr"] = "|u1";
    interface["shape"] = nb::make_tuple(element_count(view.shape) * info(view.dtype).bytes);
    interface["data"] = nb::make_tuple(reinterpret_cast<uintptr_t>(view.data), false);
    return interface;
  }
};

// What Python calls the engine. Handles share its session, which so outlives them all.
struct EngineObject {
  std::shared_ptr<Session> session;
};

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    constexpr std::array kClasses{"InvalidArgumentError", "NoRowsError",   "MismatchError",
                                  "PeerLostError",        "ShutdownError", "HorovodInternalError"};
    const nb::object type =
        nb::module_::import_("roundel.errors").attr(kClasses[static_cast<size_t>(error.kind())]);
    // A long cause may have been cut in the middle of a character.
    const std::string_view text = error.what();
    const auto message = nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
    PyErr_SetObject(type.ptr(), message.ptr());
  }
}

void finish_wait(nb::pointer_and_handle<Handle> self, bool submit) {
  Handle& handle = *self.p;
  handle.session->wait(handle.operation, submit, self.h);
  if (handle.operation->error) throw Error(*handle.operation->error);
}

nb::object submit(const EngineObject& self, bool blocking, uint32_t set, const nb::list& inputs,
                  const nb::list& outputs, uint8_t kind, std::optional<std::string_view> name,
                  bool grouped, uint8_t op, double prescale, double postscale,
                  std::optional<std::string_view> wire, int64_t subject, Dims numbers) {
  self.session->release_finished();
  nb::object object = nb::inst_alloc(nb::type<Handle>());
  auto* handle = new (nb::inst_ptr<Handle>(object)) Handle(self.session);
  nb::inst_mark_ready(object);

  Request& request = handle->operation->request;
  request.kind = static_cast<Kind>(kind);
  request.set = set;
  request.name = name.value_or("");
  request.grouped = grouped;
  request.op = static_cast<ReduceOp>(op);
  request.prescale = prescale;
  request.postscale = postscale;
  request.subject = subject;
  request.numbers = std::move(numbers);

  Buffers& buffers = handle->operation->buffers;
  const bool in_place = outputs.size() == 0 && request.kind <= Kind::Broadcast;
  try {
    for (const nb::handle tensor : inputs) {
      buffers.inputs.push_back(take_tensor(tensor, in_place, handle->leases));
    }
    for (const nb::handle tensor : outputs) {
      buffers.outputs.push_back(take_tensor(tensor, true, handle->leases));
    }
  } catch (const Error& error) {
    throw Error(error.kind(), request.title(), ": ", error.what());
  }
  describe_tensors(request, buffers, wire ? std::optional(dtype_named(*wire)) : std::nullopt);

  if (blocking) {
    finish_wait({handle, object}, true);
  } else {
    self.session->engine().submit(handle->operation);
  }
  return object;
}

void construct(EngineObject* self, int rank, int memory_fd, std::vector<int> life_fds,
               std::vector<int> pids, int launcher_pid, bool crowded, size_t fusion_threshold,
               size_t cache_capacity, double stall_warning_seconds, double stall_shutdown_seconds,
               double peer_timeout_seconds, std::string simd, std::string_view single_copy,
               nb::object when_kept_waiting) {
  if (rank < 0 || rank >= std::ssize(pids) || pids.size() != life_fds.size() ||
      pids.size() > shm::kMaxRanks) {
    throw Error(ErrorKind::Invalid, "rank ", rank, " of ", pids.size(),
                " is no valid place: a host runs 1 to ", shm::kMaxRanks, " ranks.");
  }
  const Config config{.rank = rank,
                      .life_fds = std::move(life_fds),
                      .pids = std::move(pids),
                      .launcher_pid = launcher_pid,
                      .crowded = crowded,
                      .fusion_threshold = fusion_threshold,
                      .cache_capacity = cache_capacity,
                      .stall = {stall_warning_seconds, stall_shutdown_seconds},
                      .peer_timeout_seconds = peer_timeout_seconds,
                      .simd = std::move(simd),
                      .single_copy = single_copy == "auto" ? shm::SingleCopy::Auto
                                     : single_copy == "on" ? shm::SingleCopy::On
                                                           : shm::SingleCopy::Off};
  new (self)
      EngineObject{std::make_shared<Session>(memory_fd, config, std::move(when_kept_waiting))};
}

std::vector<Output> outputs_of(const Handle& handle) {
  const Buffers& buffers = handle.operation->buffers;
  std::vector<Output> outputs;
  outputs.reserve(buffers.owned.size());
  for (size_t i = 0; i < buffers.owned.size(); ++i) {
    outputs.push_back({buffers.outputs[i], buffers.owned[i]});
  }
  return outputs;
}

void define_kinds(nb::module_& module) {
  constexpr std::array kNames{"ALLREDUCE", "BROADCAST", "ALLGATHER", "ALLTOALL",  "REDUCESCATTER",
                              "BARRIER",   "JOIN",      "ADD_SET",   "REMOVE_SET"};
  static_assert(kNames.size() == static_cast<size_t>(Kind::Leave));
  for (size_t kind = 0; kind < kNames.size(); ++kind) module.attr(kNames[kind]) = kind;
}

void define(nb::module_& module) {
  // A daemon thread or a forked child rightly still holds handles at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  define_kinds(module);
  module.def("simd_variants", [] {
    std::vector<std::string> names;
    for (const Variant* variant : Kernels::runnable()) names.emplace_back(variant->name);
    return names;
  });

  nb::class_<Output>(module, "Output")
      .def_prop_ro("shape", [](const Output& self) { return self.view.shape; })
      .def_prop_ro("__array_interface__", &Output::as_bytes_interface)
      .def("to_dlpack", [](const Output& self) { return to_capsule(self.view, self.memory); });

  nb::class_<Handle>(module, "Handle")
      .def("wait", [](nb::pointer_and_handle<Handle> self) { finish_wait(self, false); })
      .def("poll", [](Handle& self) { return self.session->engine().poll(*self.operation); })
      .def("is_held_up_by",
           [](Handle& self, uint32_t set, const std::string& name) {
             return self.session->engine().is_held_up_by(*self.operation, set, name);
           })
      .def("outputs", outputs_of)
      .def("received_rows", [](Handle& self) { return self.operation->buffers.received_rows; })
      .def("last_rank", [](Handle& self) { return self.operation->last_rank; });

  nb::class_<EngineObject>(module, "Engine")
      .def("__init__", construct, "rank"_a, "memory_fd"_a, "life_fds"_a, "pids"_a, "launcher_pid"_a,
           "crowded"_a, "fusion_threshold"_a, "cache_capacity"_a, "stall_warning_seconds"_a,
           "stall_shutdown_seconds"_a, "peer_timeout_seconds"_a, "simd"_a, "single_copy"_a,
           "when_kept_waiting"_a)
      .def("submit", submit, "blocking"_a, "set_key"_a, "inputs"_a, "outputs"_a, "kind"_a,
           "name"_a = nb::none(), "grouped"_a = false, "op"_a = static_cast<int>(ReduceOp::Sum),
           "prescale"_a = 1.0, "postscale"_a = 1.0, "wire"_a = nb::none(), "subject"_a = 0,
           "numbers"_a = nb::tuple())
      .def("shut_down", [](EngineObject& self) { self.session->shut_down(); })
      .def("after_fork_in_child", [](EngineObject& self) { self.session->after_fork_in_child(); });
}

}  // namespace
}  // namespace roundel::python

NB_MODULE(_core, module) { roundel::python::define(module); }
