#pragma once

#include <shardgrad/core/rank.h>
#include <shardgrad/distributed/groups/communicator.h>
#include <shardgrad/distributed/transport/threads.h>

#include <atomic>
#include <thread>

#include "distributed/models.h"

namespace support {

/// Connects threads, and counts what a rank sends. By its name the library takes them for
/// processes.
class CountingTransport : public sg::detail::Transport {
 public:
  explicit CountingTransport(std::unique_ptr<Transport> inner)
      : Transport("counted", inner->rank(), inner->size()), inner_(std::move(inner)) {}

  std::vector<int> run(sg::detail::Exchange& exchange,
                       sg::detail::Clock::time_point deadline) override {
    for (const sg::detail::Message& message : exchange.sends) sent += message.bytes.empty() ? 0 : 1;
    return inner_->run(exchange, deadline);
  }

  std::atomic<int> sent = 0;

 private:
  std::unique_ptr<Transport> inner_;
};

/// Runs a job over such transports, and returns each rank's error. A rank that fails ends the
/// others' waits only when they have had two seconds to find errors of their own.
inline std::vector<std::string> errors_of_counted_job(
    int ranks, const std::function<void(sg::dist::ProcessGroup&, const CountingTransport&)>& body,
    double timeout = 60) {
  const auto hub = std::make_shared<sg::detail::ThreadHub>(ranks);
  std::vector<std::string> errors(ranks);
  std::atomic<int> running = ranks;
  const auto serve = [&](int rank) {
    sg::detail::this_rank() = {rank, ranks};
    sg::set_num_threads(1);
    const auto transport = std::make_shared<CountingTransport>(hub->connect(rank));
    const auto communicator = sg::detail::Communicator::world(
        transport, {std::chrono::duration<double>(timeout), true, rank, ranks});
    try {
      sg::dist::ProcessGroup world(communicator);
      body(world, *transport);
      communicator->leave();
    } catch (const sg::Error& error) {
      errors[rank] = error.what();
      --running;
      for (int i = 0; i < 200 && running > 0; ++i)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      hub->abort(rank);
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(serve, rank);
  threads.clear();
  return errors;
}

}  // namespace support
