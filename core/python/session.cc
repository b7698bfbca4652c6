#include "python/session.h"

#include <tuple>

namespace roundel::python {
namespace {

namespace nb = nanobind;

// Releases the GIL for its lifetime, and gets it back for a moment on request.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { acquire(); }

  void run_signal_handlers() {
    acquire();
    const bool raised = PyErr_CheckSignals() != 0;
    const auto error = raised ? std::make_exception_ptr(nb::python_error()) : nullptr;
    state_ = PyEval_SaveThread();
    if (error) std::rethrow_exception(error);
  }

 private:
  // Before 3.14, Python ends a daemon thread that asks for the GIL during the interpreter's exit
  // by unwinding its stack, which would abort the process from here. Such a thread parks instead.
  void acquire() const noexcept {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

  PyThreadState* state_;
};

}  // namespace

Session::Session(int memory_fd, const Config& config, nb::object when_kept_waiting)
    : engine_(std::make_unique<Engine>(
          std::make_shared<shm::Segment>(memory_fd, static_cast<int>(config.pids.size())), config)),
      when_kept_waiting_(std::move(when_kept_waiting)) {}

Engine& Session::engine() const {
  if (!engine_) {
    throw Error(ErrorKind::Internal,
                "this process is a fork of a rank, such as a DataLoader worker, and cannot take "
                "part in collectives. Call them in the process that called init().");
  }
  return *engine_;
}

void Session::wait(const std::shared_ptr<Operation>& operation, bool submit, nb::handle self) {
  Engine& engine = this->engine();
  while (true) {
    {
      WithoutGil released;
      const Engine::Interrupt interrupt = [&] { released.run_signal_handlers(); };
      if (std::exchange(submit, false) ? engine.submit_and_wait(operation, interrupt)
                                       : engine.wait(*operation, interrupt)) {
        return;
      }
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (self.is_valid()) when_kept_waiting_(self);
  }
}

void Session::shut_down() {
  if (!engine_) return;
  const auto leave = std::make_shared<Operation>();
  leave->request.kind = Kind::Leave;
  std::exception_ptr interruption;
  try {
    wait(leave, true, {});
  } catch (...) {
    interruption = std::current_exception();
  }
  {
    const WithoutGil released;
    engine_->close();
  }
  release_finished();
  if (interruption) std::rethrow_exception(interruption);
}

void Session::after_fork_in_child() {
  if (!engine_) return;
  engine_->close_descriptors();
  // Leaked on purpose: its threads and its mapping do not exist here, and its lock may be held.
  std::ignore = engine_.release();
}

void Session::adopt(std::shared_ptr<Operation> operation, std::vector<Lease> leases) {
  orphans_.push_back({std::move(operation), std::move(leases)});
}

void Session::release_finished() {
  if (orphans_.empty()) return;
  // Through a local, because releasing a tensor can run Python code that comes back here.
  for (Orphan& orphan : std::exchange(orphans_, {})) {
    if (!orphan.operation->done.load()) orphans_.push_back(std::move(orphan));
  }
}

Handle::~Handle() {
  const bool in_flight = operation && !operation->done.load() && operation.use_count() > 1;
  if (in_flight) session->adopt(std::move(operation), std::move(leases));
}

}  // namespace roundel::python
