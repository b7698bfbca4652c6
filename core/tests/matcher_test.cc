#include "engine/matcher.h"

#include <algorithm>
#include <random>

#include "tests/testing.h"

namespace roundel {
namespace {

constexpr int kRanks = 4;

// One log, read by every rank's matcher.
struct Readers {
  std::deque<Matcher> matchers;
  uint64_t position = 0;

  Readers() {
    for (int rank = 0; rank < kRanks; ++rank) matchers.emplace_back(rank, kRanks);
  }
  void announce(int rank, const Request& request) {
    std::string bytes;
    encode(request, bytes);
    for (Matcher& matcher : matchers) matcher.announce({position, rank, matcher.intern(bytes)});
    ++position;
  }
  std::vector<std::string> drain(int rank) {
    std::vector<std::string> names;
    while (!matchers[rank].ready.empty())
      names.push_back(matchers[rank].ready.pop()->request().name);
    return names;
  }
};

Request named(Kind kind, uint32_t set, std::string name) {
  Request request;
  request.kind = kind;
  request.set = set;
  request.name = std::move(name);
  if (kind < Kind::Barrier) request.tensors.push_back({});
  return request;
}

TEST(a_rank_that_leaves_a_failed_job_is_not_blamed) {
  for (const int64_t job_had_failed : {0, 1}) {
    Readers readers;
    Request leave = named(Kind::Leave, kGlobalSet, "");
    leave.subject = job_had_failed;
    readers.announce(1, leave);
    CHECK(readers.matchers[0].find_set(kGlobalSet)->closed.has_value() == (job_had_failed == 0));
  }
}

TEST(long_doubles_of_different_processors_are_refused) {
  for (const DType dtype : {DType::LongDouble, DType::ComplexLong, DType::Float64}) {
    Readers readers;
    for (int rank = 0; rank < kRanks; ++rank) {
      Request request = named(Kind::Allreduce, kGlobalSet, "sum");
      request.tensors[0].dtype = request.tensors[0].wire = dtype;
      request.tensors[0].long_double_digits = rank == 2 ? 113 : 64;
      readers.announce(rank, request);
    }
    for (Matcher& matcher : readers.matchers) {
      const auto match = matcher.ready.pop();
      const std::string error = match->error ? match->error->what() : "";
      CHECK(dtype == DType::Float64
                ? error.empty()
                : error.find("longdouble: 113 on rank 2; 64 on ranks 0, 1, 3.") !=
                      std::string::npos);
    }
  }
}

TEST(overlapping_sets_get_one_order) {
  const std::vector<Dims> sets{{0, 1, 2, 3}, {0, 1}, {1, 2, 3}, {0, 1, 3}};
  std::mt19937 random(4);
  Readers readers;
  for (uint32_t key = 1; key < sets.size(); ++key) {
    Request add = named(Kind::AddSet, kGlobalSet, "");
    add.subject = key;
    add.numbers = sets[key];
    for (int rank = 0; rank < kRanks; ++rank) readers.announce(rank, add);
  }
  for (int rank = 0; rank < kRanks; ++rank) readers.drain(rank);

  std::vector<std::pair<int, Request>> announcements;
  for (uint32_t i = 0; i < 400; ++i) {
    const uint32_t key = i % sets.size();
    for (const int64_t rank : sets[key]) {
      announcements.emplace_back(rank, named(Kind::Allreduce, key, std::to_string(i)));
    }
  }
  std::ranges::shuffle(announcements, random);
  for (const auto& [rank, request] : announcements) readers.announce(rank, request);

  // Rank 1 is in every set. The others must have its order, less what is not theirs.
  const std::vector<std::string> all = readers.drain(1);
  CHECK(all.size() == 400);
  for (const int rank : {0, 2, 3}) {
    std::vector<std::string> expected = all;
    std::erase_if(expected, [&](const std::string& name) {
      return std::ranges::count(sets[std::stoi(name) % sets.size()], rank) == 0;
    });
    CHECK(readers.drain(rank) == expected);
  }
}

TEST(joining_completes_what_waited_only_for_the_joiner) {
  Readers readers;
  for (int rank = 0; rank < 3; ++rank) readers.announce(rank, named(Kind::Allreduce, 0, "late"));
  readers.announce(0, named(Kind::Allreduce, 0, "only rank 0"));
  CHECK(readers.drain(3).empty());
  readers.announce(3, named(Kind::Join, 0, ""));
  CHECK(readers.drain(3) == std::vector<std::string>{"late"});
  for (int rank = 0; rank < 3; ++rank) readers.announce(rank, named(Kind::Join, 0, ""));
  CHECK(readers.drain(3) == std::vector<std::string>{"only rank 0", ""});
  // Nobody is joined any more.
  readers.announce(0, named(Kind::Allreduce, 0, "next"));
  CHECK(readers.drain(3).empty());
}

}  // namespace
}  // namespace roundel
