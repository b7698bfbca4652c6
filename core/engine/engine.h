#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "backends/shm/shm_backend.h"
#include "backends/shm/spacing.h"
#include "base/pool.h"
#include "engine/board.h"
#include "engine/stall.h"
#include "engine/watch.h"

namespace roundel {

struct Config {
  int rank = 0;
  std::vector<int> life_fds;  // By rank; borrowed during construction.
  std::vector<int> pids;
  int launcher_pid = 0;
  // These two must be equal on all ranks.
  bool crowded = false;  // There are more ranks than cores.
  size_t fusion_threshold = 0;
  size_t cache_capacity = 1024;
  StallLimits stall;
  double peer_timeout_seconds = 0;
  std::string simd = "auto";
  shm::SingleCopy single_copy = shm::SingleCopy::Auto;
};

// Serves one fixed membership and all of its process sets. Every method may be called from any
// thread. The lock is held only for bookkeeping, never while waiting or moving a large tensor;
// one thread at a time has the separate role of executing matches, in their agreed order.
class Engine {
 public:
  // Called now and then while a transfer is stuck. If it throws, the generation ends.
  using Interrupt = std::function<void()>;

  Engine(std::shared_ptr<shm::Segment> segment, const Config& config);
  ~Engine() { close(); }

  // Announces the operation and returns. Throws if the arguments are wrong; any later failure
  // is the operation's `error`. Submitting `Kind::Leave` is how a rank shuts down.
  void submit(const std::shared_ptr<Operation>& operation);
  // Executes matches in the calling thread until the operation is done, or returns false after
  // a short while so that the caller can handle signals and call again.
  bool wait(Operation& operation, const Interrupt& interrupt);
  // Both at once, which keeps the progress thread out of it.
  bool submit_and_wait(const std::shared_ptr<Operation>& operation, const Interrupt& interrupt);
  bool poll(const Operation& operation);

  // Whether the operation needs a rank that has itself submitted the allreduce `name`, which
  // waits for this rank.
  bool is_held_up_by(const Operation& operation, uint32_t set, const std::string& name);

  // Ends the generation on all ranks. Never blocks.
  void abort(const Error& cause) { peers_.report_failed(peers_.rank(), cause); }
  // Stops the threads. Aborts, unless this rank has left.
  void close();
  // In a forked child, which must then neither use nor destroy the engine.
  void close_descriptors() { watch_.close_descriptors(); }

  const Kernels& kernels() const { return kernels_; }

 private:
  using Lock = std::unique_lock<std::mutex>;
  enum class Progress : uint8_t { Running, Napping, Asleep };
  class Attendance;

  void enqueue(const std::shared_ptr<Operation>& operation);
  void claim_name(const Operation& operation);
  bool attend(Lock& lock, Operation& operation, const Interrupt& interrupt);
  bool advance(Lock& lock, const Interrupt* interrupt);
  void execute_next(Lock& lock, const Interrupt* interrupt);
  void transfer(Lock& lock);
  size_t count_fusable() const;
  void fail_everything();
  void finish(const std::shared_ptr<Operation>& operation, std::optional<Error> error);
  void run_callbacks(Lock& lock);
  void hand_over();
  void notify_callers();
  bool has_work() const;
  shm::Interest interest() const;
  void serve_in_background();
  bool on_tick();

  const Config config_;
  const std::shared_ptr<shm::Segment> segment_;
  const Kernels kernels_;
  const std::shared_ptr<Pool> pool_ = std::make_shared<Pool>();
  shm::Peers peers_;

  // Belong to the thread that is executing.
  shm::Lockstep lockstep_;
  shm::DirectReads direct_reads_;
  shm::ShmBackend backend_;
  std::vector<Match> batch_;
  const Interrupt* interrupt_ = nullptr;

  std::mutex mutex_;
  Matcher matcher_;
  Board board_;
  shm::Spacing spacing_{peers_, config_.crowded};
  std::string encoded_;
  std::thread::id executor_;
  std::optional<Error> ended_;  // Once set, every operation fails with it.
  std::vector<std::shared_ptr<Operation>> callbacks_due_;
  size_t pending_ = 0;
  size_t pending_with_callback_ = 0;
  uint64_t waits_returned_ = 0;
  int callers_ = 0;  // Threads that are waiting in the engine, and so do its work.
  int sleeping_callers_ = 0;
  Progress progress_ = Progress::Running;
  bool busy_since_nap_ = false;
  bool closing_ = false;
  std::atomic<uint32_t> events_ = 0;  // For spinning callers: something changed under the lock.

  std::once_flag closed_;
  Watch watch_;
  std::thread progress_thread_;
};

// For a process that has only a copy of an engine.
Error forked_child_error();

}  // namespace roundel
