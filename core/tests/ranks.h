// Runs whole engines as threads of one process on one mapping, so that ThreadSanitizer sees the
// accesses of all ranks.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "collectives/arguments.h"
#include "engine/engine.h"
#include "tests/testing.h"

namespace roundel::testing {

// An in-place operation on a vector of floats.
struct Call {
  std::vector<float> values;
  std::shared_ptr<Operation> operation = std::make_shared<Operation>();

  Call(Kind kind, std::string name, std::vector<float> input = {}, uint32_t set = kGlobalSet)
      : values(std::move(input)) {
    Request& request = operation->request;
    request.kind = kind;
    request.name = std::move(name);
    request.set = set;
    if (kind >= Kind::Barrier) return;
    operation->buffers.inputs.push_back({reinterpret_cast<std::byte*>(values.data()),
                                         DType::Float32,
                                         {},
                                         {std::ssize(values)},
                                         {}});
    describe_tensors(request, operation->buffers, "");
  }
  Call(const Call&) = delete;

  std::vector<float> result() const {
    if (operation->error) std::fprintf(stderr, "%s\n", operation->error->what());
    CHECK(!operation->error);
    if (operation->buffers.outputs.empty()) return values;
    const View& view = operation->buffers.outputs[0];
    const auto* first = reinterpret_cast<const float*>(view.data);
    return {first, first + view.shape[0]};
  }
  bool failed_with(ErrorKind kind, std::string_view words) const {
    const auto& error = operation->error;
    return error && error->kind() == kind &&
           std::string_view(error->what()).find(words) != SIZE_MAX;
  }
};

struct Rank {
  Engine& engine;
  int rank;
  int size;
  sys::Descriptor& life;  // Closing it looks like this rank's death to the others.

  Call& finish(Call& call) const {
    while (!engine.wait(*call.operation, [] {})) {
    }
    return call;
  }
  Call& run(Call&& call) const { return run(call); }
  Call& run(Call& call) const {
    return engine.submit_and_wait(call.operation, [] {}) ? call : finish(call);
  }
};

inline void run_ranks(int size, Config config, const std::function<void(Rank&)>& body) {
  const sys::Descriptor memory(memfd_create("ranks", 0));
  const auto segment = std::make_shared<shm::Segment>(memory.get(), size);
  std::vector<sys::Descriptor> watched;
  std::vector<sys::Descriptor> held;
  for (int rank = 0; rank < size; ++rank) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    config.life_fds.push_back(watched.emplace_back(ends[0]).get());
    held.emplace_back(ends[1]);
  }
  config.pids.assign(size, getpid());
  std::vector<std::jthread> threads;
  for (config.rank = 0; config.rank < size; ++config.rank) {
    threads.emplace_back([&, config] {
      Engine engine(segment, config);
      Rank rank{engine, config.rank, size, held[config.rank]};
      body(rank);
      rank.run(Call(Kind::Leave, ""));
    });
  }
}

}  // namespace roundel::testing
