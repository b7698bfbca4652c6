#include "backends/shm/shm_backend.h"

#include <algorithm>
#include <cstdlib>

namespace roundel::shm {
namespace {

size_t tun(const char* n, size_t d) {
  const char* v = getenv(n);
  return v ? atol(v) : d;
}
// Small enough that a round stays in the second-level cache.
const size_t kChunkBytes = tun("T_CHUNK", size_t{32} << 10);
// From here up, one copy by the kernel beats two through the staging area.
const size_t kDirectBytes = tun("T_DIRECT", size_t{32} << 10);
// A multiple of every element size.
constexpr size_t kLine = 64;

size_t longest_share(const Bounds& bounds) {
  size_t longest = 0;
  for (size_t m = 1; m < bounds.size(); ++m) longest = std::max(longest, bounds[m] - bounds[m - 1]);
  return longest;
}

bool contains(std::span<const int> sorted, int member) {
  return std::ranges::binary_search(sorted, member);
}

}  // namespace

// Divides each half of every member's staging area into equal slots.
class ShmBackend::Slots {
 public:
  Slots(const Peers& peers, const Group& group, size_t bytes)
      : group(group), peers_(peers), bytes_(bytes) {}

  std::byte* at(int member, size_t round, int slot) const {
    return peers_.seat(group.ranks[member]).staging.data() + (round % 2 * (kStagingBytes / 2)) +
           (slot * bytes_);
  }
  size_t rounds(size_t longest) const { return (longest + bytes_ - 1) / bytes_; }
  // The part of `whole` that moves in `round`.
  Range chunk(Range whole, size_t round) const {
    const size_t done = std::min(whole.bytes, round * bytes_);
    return {whole.offset + done, std::min(bytes_, whole.bytes - done)};
  }
  Range chunk(const Bounds& bounds, int member, size_t round) const {
    return chunk({bounds[member], bounds[member + 1] - bounds[member]}, round);
  }

  const Group& group;

 private:
  const Peers& peers_;
  size_t bytes_;
};

ShmBackend::ShmBackend(const Peers& peers, const Kernels& kernels, Lockstep& lockstep,
                       DirectReads& direct, bool crowded)
    : peers_(peers), kernels_(kernels), lockstep_(lockstep), direct_(direct), crowded_(crowded) {}

ShmBackend::Slots ShmBackend::slots_for(const Group& group, int count) const {
  const size_t most = kStagingBytes / 2 / count / kLine * kLine;
  // Where ranks share cores, each step costs a switch of process, which outweighs the cache.
  return {peers_, group, crowded_ ? most : std::min(most, kChunkBytes)};
}

// Puts the chunk that is meant for member m in slot m.
void ShmBackend::stage_shares(const Slots& slots, size_t round, const Stream& in,
                              const Bounds& bounds) const {
  const int me = slots.group.me;
  for (int member = 0; member < slots.group.size(); ++member) {
    const Range chunk = slots.chunk(bounds, member, round);
    if (member != me) in.read(chunk.offset, chunk.bytes, slots.at(me, round, member));
  }
}

// Reduces the range `from` of this member's input with what the others staged for it. The result
// goes to `out` at `to`, and to `copy` unless that is null. The member's own slot is scratch.
void ShmBackend::reduce_share(const Slots& slots, size_t round, const Reduction& reduction,
                              std::span<const int> joined, const Stream& in, Range from,
                              const Stream& out, size_t to, std::byte* copy) {
  if (from.bytes == 0) return;
  const int me = slots.group.me;
  std::byte* scratch = slots.at(me, round, me);
  sources_.clear();
  for (int member = 0; member < slots.group.size(); ++member) {
    if (contains(joined, member)) continue;
    const std::byte* source = member == me ? in.direct(from.offset, from.bytes) : nullptr;
    if (member == me && source == nullptr) in.read(from.offset, from.bytes, scratch);
    sources_.push_back(source != nullptr ? source : slots.at(member, round, me));
  }
  const bool wanted = !contains(joined, me);
  if (std::byte* result = wanted ? out.direct(to, from.bytes) : nullptr) {
    return kernels_.reduce(reduction, sources_, result, copy, from.bytes);
  }
  std::byte* result = copy != nullptr ? copy : scratch;
  kernels_.reduce(reduction, sources_, result, nullptr, from.bytes);
  if (wanted) out.write(to, from.bytes, result);
}

// A reduce-scatter and an allgather, pipelined: while chunk k is staged, chunk k - 1 is reduced
// and chunk k - 2 is collected.
void ShmBackend::allreduce(const Group& group, const Reduction& reduction,
                           std::span<const int> joined, const Stream& in, const Stream& out,
                           size_t bytes) {
  const int size = group.size();
  const int result_slot = size;
  const Slots slots = slots_for(group, size + 1);
  const size_t share = (bytes + (size * kLine) - 1) / (size * kLine) * kLine;
  Bounds bounds(size + 1);
  for (int member = 0; member <= size; ++member) bounds[member] = std::min(bytes, member * share);
  const size_t rounds = slots.rounds(share);
  const bool active = !contains(joined, group.me);

  lockstep_.begin();
  for (size_t round = 0; round < rounds + 2; ++round) {
    if (round > 0) lockstep_.step(group);
    if (active && round < rounds) stage_shares(slots, round, in, bounds);
    if (round >= 1) {
      const Range mine = slots.chunk(bounds, group.me, round - 1);
      reduce_share(slots, round - 1, reduction, joined, in, mine, out, mine.offset,
                   slots.at(group.me, round - 1, result_slot));
    }
    for (int member = 0; active && round >= 2 && member < size; ++member) {
      if (member == group.me) continue;
      const Range theirs = slots.chunk(bounds, member, round - 2);
      out.write(theirs.offset, theirs.bytes, slots.at(member, round - 2, result_slot));
    }
  }
  lockstep_.end(group);
}

void ShmBackend::reduce_scatter(const Group& group, const Reduction& reduction, const Stream& in,
                                const Stream& out, const Bounds& bounds) {
  const Slots slots = slots_for(group, group.size());
  const size_t rounds = slots.rounds(longest_share(bounds));
  lockstep_.begin();
  for (size_t round = 0; round < rounds; ++round) {
    stage_shares(slots, round, in, bounds);
    lockstep_.step(group);
    const Range mine = slots.chunk(bounds, group.me, round);
    reduce_share(slots, round, reduction, {}, in, mine, out, mine.offset - bounds[group.me],
                 nullptr);
  }
  lockstep_.end(group);
}

void ShmBackend::allgather(const Group& group, const Stream& in, const Stream& out,
                           const Bounds& bounds) {
  std::vector<Pull> pulls(group.size());
  for (int member = 0; member < group.size(); ++member) {
    pulls[member] = {{0, bounds[member + 1] - bounds[member]}, bounds[member]};
  }
  const size_t longest = longest_share(bounds);
  lockstep_.begin();
  if (pull_directly(group, in, out, pulls, longest)) return;

  const Slots slots = slots_for(group, 1);
  for (size_t round = 0; round < slots.rounds(longest); ++round) {
    const Range mine = slots.chunk(pulls[group.me].from, round);
    in.read(mine.offset, mine.bytes, slots.at(group.me, round, 0));
    lockstep_.step(group);
    for (int member = 0; member < group.size(); ++member) {
      if (member == group.me && &in == &out) continue;
      const Range chunk = slots.chunk(bounds, member, round);
      out.write(chunk.offset, chunk.bytes, slots.at(member, round, 0));
    }
  }
  lockstep_.end(group);
}

void ShmBackend::alltoall(const Group& group, const Stream& in, const Stream& out,
                          std::span<const Bounds> sends) {
  const int me = group.me;
  std::vector<Pull> pulls;
  size_t received = 0;
  size_t longest = 0;
  for (const Bounds& sent : sends) {
    pulls.push_back({{sent[me], sent[me + 1] - sent[me]}, received});
    received += pulls.back().from.bytes;
    longest = std::max(longest, longest_share(sent));
  }
  lockstep_.begin();
  if (pull_directly(group, in, out, pulls, longest)) return;

  const Slots slots = slots_for(group, group.size());
  out.copy(pulls[me].to, in, pulls[me].from.offset, pulls[me].from.bytes);
  for (size_t round = 0; round < slots.rounds(longest); ++round) {
    stage_shares(slots, round, in, sends[me]);
    lockstep_.step(group);
    for (int member = 0; member < group.size(); ++member) {
      const Range chunk = slots.chunk({pulls[member].to, pulls[member].from.bytes}, round);
      if (member != me) out.write(chunk.offset, chunk.bytes, slots.at(member, round, me));
    }
  }
  lockstep_.end(group);
}

// Does the whole transfer and returns true, or finds that some member cannot and returns false.
// Every member gets the same answer.
bool ShmBackend::pull_directly(const Group& group, const Stream& in, const Stream& out,
                               std::span<const Pull> pulls, size_t longest) {
  if (longest < kDirectBytes) return false;
  const auto plain = [](const Stream& stream) {
    return stream.size() == 0 || stream.direct(0, stream.size()) != nullptr;
  };
  Seat& mine = peers_.mine();
  mine.window_open = plain(in) && plain(out) && direct_.reaches(group);
  mine.window = reinterpret_cast<uintptr_t>(in.direct(0, in.size()));
  lockstep_.step(group);
  if (!std::ranges::all_of(group.ranks, [&](int rank) { return peers_.seat(rank).window_open; })) {
    return false;
  }
  // Each starts with its neighbour, so that they do not all read one process at once.
  for (int turn = 1; turn < group.size(); ++turn) {
    const int member = (group.me + turn) % group.size();
    const auto& [from, to] = pulls[member];
    const int rank = group.ranks[member];
    direct_.read(rank, peers_.seat(rank).window + from.offset, out.direct(to, from.bytes),
                 from.bytes);
  }
  const auto& [from, to] = pulls[group.me];
  if (&in != &out) out.copy(to, in, from.offset, from.bytes);
  // The input must stay as it is until all have read it.
  lockstep_.step(group);
  return true;
}

}  // namespace roundel::shm
