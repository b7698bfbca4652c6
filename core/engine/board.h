#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "backends/shm/log.h"
#include "backends/shm/payloads.h"
#include "engine/matcher.h"

namespace roundel {

// Carries announcements between the ranks of one host and feeds them to the matcher in the one
// order of the log. A request's text is sent once and then goes by a short id of the sender's.
// Used under the engine's lock, except where noted.
class Board {
 public:
  Board(const shm::Segment& segment, const shm::Peers& peers, const Kernels& kernels,
        Matcher& matcher, size_t cache_capacity);

  // Never waits: what does not fit now is sent by a later `exchange`.
  void post(std::shared_ptr<Operation> operation);
  // Reads what is new and sends what is left over.
  void exchange();
  bool has_backlog() const { return !outbox_.empty(); }
  std::deque<std::shared_ptr<Operation>> abandon_backlog() { return std::exchange(outbox_, {}); }

  uint64_t position() const { return log_.position(); }
  // Needs no lock.
  bool has_news_at(uint64_t position) const { return log_.is_written(position); }

  // This rank has finished with a match, or with all of them before `position`.
  void finished(const Match& match);
  void finished_before(uint64_t position) const;

 private:
  struct Sender {
    std::vector<std::shared_ptr<const KnownRequest>> cache;
    std::string partial;
    size_t text_read = 0;
  };
  struct SentText {
    uint64_t position;
    size_t bytes;
  };

  void read();
  void receive_text(const shm::Record& record);
  void receive_announcement(const shm::Record& record, uint64_t position);
  bool send(Operation& operation);
  bool define(const KnownRequest& request);
  uint32_t place_payload(Operation& operation);
  bool append(const shm::Record& record);

  const shm::Peers& peers_;
  const Kernels& kernels_;
  Matcher& matcher_;
  shm::Log log_;
  shm::Payloads payloads_;
  std::vector<Sender> senders_;
  std::deque<std::shared_ptr<Operation>> outbox_;
  std::deque<SentText> sent_text_;  // Not yet read by all.
  size_t free_text_ = shm::kTextBytes;
  size_t cache_capacity_;
  size_t next_id_ = 0;
  size_t cached_text_ = 0;  // Under the ids before `next_id_`.
  uint64_t woke_readers_at_ = 0;
};

}  // namespace roundel
