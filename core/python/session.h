#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "engine/engine.h"
#include "python/intake.h"

namespace roundel::python {

// An engine as Python uses it. Everything here is called with the GIL held.
class Session {
 public:
  // `when_kept_waiting(handle)` is called now and then from a wait that is taking long.
  Session(int memory_fd, const Config& config, nanobind::object when_kept_waiting);

  // Throws in a forked child.
  Engine& engine() const;
  // Waits without the GIL. Signal handlers run meanwhile, and what they raise ends the wait.
  // `self` is the Python object of the operation's handle.
  void wait(const std::shared_ptr<Operation>& operation, bool submit, nanobind::handle self);
  // Lets the operations that are already matched finish, and then stops the engine.
  void shut_down();
  void after_fork_in_child();

  // Holds the tensors of an operation whose handle is gone, until the engine is done with them.
  void adopt(std::shared_ptr<Operation> operation, std::vector<Lease> leases);
  void release_finished();

 private:
  struct Orphan {
    std::shared_ptr<Operation> operation;
    std::vector<Lease> leases;
  };

  std::vector<Orphan> orphans_;  // Outlives the engine's threads.
  std::unique_ptr<Engine> engine_;
  nanobind::object when_kept_waiting_;
};

// A submitted operation, with the Python objects that it needs.
struct Handle {
  explicit Handle(std::shared_ptr<Session> owner) : session(std::move(owner)) {}
  Handle(const Handle&) = delete;
  ~Handle();

  std::shared_ptr<Session> session;
  std::shared_ptr<Operation> operation = std::make_shared<Operation>();
  std::vector<Lease> leases;
};

}  // namespace roundel::python
