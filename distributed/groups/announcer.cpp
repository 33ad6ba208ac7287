#include "shardgrad/distributed/groups/announcer.h"

#include <condition_variable>

namespace shardgrad::detail {

void Announcer::begin(const Signature& signature) {
  const std::scoped_lock lock(mutex_);
  awaited_ = signature;
  due_ = Clock::now() + patience_;
  if (!patrol_.joinable())
    patrol_ = std::jthread([this](const std::stop_token& stop) { patrol(stop); });
}

void Announcer::end() {
  const std::scoped_lock lock(mutex_);
  awaited_.reset();
}

void Announcer::announce(const Signature& signature) {
  const std::scoped_lock lock(mutex_);
  send(signature);
}

bool Announcer::has_announced(std::int64_t number) {
  const std::scoped_lock lock(mutex_);
  return sending_[number % 2].valid();
}

bool Announcer::finish(std::int64_t number, Clock::time_point deadline) {
  const std::scoped_lock lock(mutex_);
  std::future<void>& sending = sending_[number % 2];
  if (sending.wait_until(deadline) != std::future_status::ready) return false;
  sending = {};  // a send that failed has been reported by the receive from the same peer
  return true;
}

void Announcer::send(const Signature& signature) {
  std::future<void>& sending = sending_[signature.number % 2];
  if (sending.valid()) return;
  sending = std::async(std::launch::async, [this, note = Note{signature}]() mutable {
    Exchange exchange;
    for (const int peer : peers_)
      exchange.sends.push_back({peer, note.bytes(), channel(note.signature.number)});
    transport_.run(exchange, Clock::now() + for_ever);
  });
}

// This thread never sleeps for longer than the patience, so `begin` need not wake it.
void Announcer::patrol(const std::stop_token& stop) {
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    if (awaited_ && Clock::now() >= due_) {
      send(*awaited_);
      awaited_.reset();
    }
    const Clock::time_point next = awaited_ ? due_ : Clock::now() + patience_;
    stopped.wait_until(lock, stop, next, [] { return false; });
  }
}

}  // namespace shardgrad::detail
