#include "shardgrad/distributed/transport/threads.h"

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
  for (std::condition_variable& rank : changed_) rank.notify_all();
}

void ThreadHub::wake_peers(std::span<const Transfer> transfers) {
  for (const Transfer& transfer : transfers) changed_[transfer.message->peer].notify_all();
}

bool ThreadHub::collect(std::vector<Transfer>& incoming, const Exchange& exchange, Lock& lock) {
  const auto awaited = [](const Transfer& in) { return in.mailbox->stage != Stage::posted; };
  if (exchange.consume && std::ranges::any_of(incoming, awaited)) return false;
  const auto first_arrived = std::partition(incoming.begin(), incoming.end(), awaited);
  const std::span arrived(first_arrived, incoming.end());
  if (arrived.empty()) return false;

  for (const Transfer& in : arrived) in.mailbox->stage = Stage::being_read;
  lock.unlock();
  for (const Transfer& in : arrived) {
    if (exchange.consume) {
      in.message->bytes = in.mailbox->message;
    } else {
      std::ranges::copy(in.mailbox->message, in.message->bytes.begin());
    }
  }
  if (exchange.consume) exchange.consume();
  lock.lock();
  for (const Transfer& in : arrived) *in.mailbox = {};
  wake_peers(arrived);
  incoming.erase(first_arrived, incoming.end());
  return true;
}

std::vector<int> ThreadHub::run(int rank, Exchange& exchange, Clock::time_point deadline) {
  Lock lock(mutex_);
  std::vector<Transfer> outgoing;
  std::vector<Transfer> incoming;
  for (Message& message : exchange.sends) {
    if (message.bytes.empty()) continue;
    outgoing.push_back({&message, &mailboxes_[{message.channel, rank, message.peer}]});
    outgoing.back().mailbox->message = message.bytes;
    outgoing.back().mailbox->stage = Stage::posted;
  }
  for (Message& message : exchange.receives) {
    if (message.bytes.empty()) continue;
    incoming.push_back({&message, &mailboxes_[{message.channel, message.peer, rank}]});
    incoming.back().mailbox->receiver_waits = true;
  }
  wake_peers(outgoing);

  const auto is_awaited = [](const Transfer& out) { return out.mailbox->receiver_waits; };
  while (true) {
    if (collect(incoming, exchange, lock)) continue;
    std::erase_if(outgoing, [](const Transfer& out) { return out.mailbox->stage == Stage::empty; });
    if (incoming.empty() && outgoing.empty()) return {};
    // An exchange that all have reached is finished, so that each rank learns what the others sent.
    const bool all_reached = incoming.empty() && std::ranges::all_of(outgoing, is_awaited);
    if ((failed_rank_ && !all_reached) || Clock::now() >= deadline) break;
    changed_[rank].wait_until(lock, deadline);
  }
  for (const Transfer& in : incoming) in.mailbox->receiver_waits = false;
  wake_peers(incoming);

  std::vector<int> absent;
  for (const Transfer& late : incoming.empty() ? outgoing : incoming) {
    if (incoming.empty() || late.mailbox->stage != Stage::posted)
      absent.push_back(late.message->peer);
  }
  // The messages' memory is about to be freed, so take them back once nobody is reading.
  for (const Transfer& out : outgoing) {
    changed_[rank].wait(lock, [&] { return out.mailbox->stage != Stage::being_read; });
    out.mailbox->stage = Stage::empty;
  }
  check(!failed_rank_, "a collective was abandoned because rank {} failed",
        failed_rank_.value_or(0));
  return absent;
}

}  // namespace shardgrad::detail
