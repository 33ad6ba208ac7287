#include "shardgrad/distributed/backends/threads.h"

#include <algorithm>
#include <utility>

#include "shardgrad/core/check.h"

namespace shardgrad::detail {

class ThreadHub::Endpoint : public Transport {
 public:
  Endpoint(std::shared_ptr<ThreadHub> hub, int rank)
      : Transport("threads", rank, hub->size_), hub_(std::move(hub)) {}

  std::vector<int> run(Exchange& exchange, Clock::time_point deadline) override {
    return hub_->run(rank(), exchange, deadline);
  }

 private:
  std::shared_ptr<ThreadHub> hub_;
};

std::unique_ptr<Transport> ThreadHub::connect(int rank) {
  return std::make_unique<Endpoint>(shared_from_this(), rank);
}

void ThreadHub::abort(int failed_rank) {
  const std::scoped_lock lock(mutex_);
  if (!failed_rank_) failed_rank_ = failed_rank;
  changed_.notify_all();
}

std::vector<int> ThreadHub::run(int rank, Exchange& exchange, Clock::time_point deadline) {
  const auto peers_where = [&](const auto& holds) {
    std::vector<int> peers;
    for (int peer = 0; peer < size_; ++peer) {
      if (holds(peer)) peers.push_back(peer);
    }
    return peers;
  };
  const auto expected = [&](int peer) { return !exchange.receives[peer].empty(); };
  const auto awaited = [&](int peer) {
    return expected(peer) && mailbox(peer, rank).stage != Stage::posted;
  };
  const auto unread = [&](int peer) { return mailbox(rank, peer).stage != Stage::empty; };
  const auto reading = [&](int peer) { return mailbox(rank, peer).stage == Stage::being_read; };

  std::unique_lock lock(mutex_);
  const auto wait_for_none = [&](const auto& pending) {
    changed_.wait_until(lock, deadline,
                        [&] { return failed_rank_ || peers_where(pending).empty(); });
    return peers_where(pending);
  };

  for (int peer = 0; peer < size_; ++peer) {
    if (!exchange.sends[peer].empty()) mailbox(rank, peer) = {exchange.sends[peer], Stage::posted};
  }
  changed_.notify_all();
  std::vector<int> absent = wait_for_none(awaited);

  const std::vector<int> arrived =
      peers_where([&](int peer) { return expected(peer) && !awaited(peer); });
  for (const int peer : arrived) mailbox(peer, rank).stage = Stage::being_read;
  lock.unlock();
  for (const int peer : arrived) {
    if (exchange.consume) {
      exchange.receives[peer] = mailbox(peer, rank).message;
    } else {
      std::ranges::copy(mailbox(peer, rank).message, exchange.receives[peer].begin());
    }
  }
  if (exchange.consume && absent.empty()) exchange.consume();
  lock.lock();
  for (const int peer : arrived) mailbox(peer, rank).stage = Stage::empty;
  changed_.notify_all();

  if (absent.empty()) absent = wait_for_none(unread);
  if (absent.empty()) return absent;

  // Ranks that gave up at about the same time still want to see what this one posted.
  const bool aborted = failed_rank_.has_value();
  const auto unread_by_present = [&](int peer) {
    return unread(peer) && std::ranges::count(absent, peer) == 0;
  };
  changed_.wait_for(lock, std::chrono::seconds(1),
                    [&] { return failed_rank_ || peers_where(unread_by_present).empty(); });
  // The messages' memory is about to be freed, so take them back once nobody is reading.
  changed_.wait(lock, [&] { return peers_where(reading).empty(); });
  for (int peer = 0; peer < size_; ++peer) mailbox(rank, peer).stage = Stage::empty;
  check(!aborted, "a collective was abandoned because rank {} failed", failed_rank_.value_or(0));
  return absent;
}

}  // namespace shardgrad::detail
