#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardgrad/core/error.h"

namespace shardgrad::detail {

using Bytes = std::span<std::byte>;
using Clock = std::chrono::steady_clock;

/// Messages between two ranks on one channel arrive in order. An empty one is not sent.
struct Message {
  int peer;
  Bytes bytes;
  int channel = 0;
};

/// One round of messages, at most one each way for each peer and channel. What one rank sends, its
/// peer expects at the same size.
struct Exchange {
  std::vector<Message> sends;
  std::vector<Message> receives;
  /// If set, it runs when everything has arrived, and nothing else will read the data. A transport
  /// may then point `receives` at the senders' own memory instead of copying.
  std::function<void()> consume;
};

/// "rank 2" or "ranks 0, 1".
inline std::string name_ranks(std::span<const int> ranks) {
  std::string text;
  for (const int rank : ranks) text += (text.empty() ? "" : ", ") + std::to_string(rank);
  return (ranks.size() == 1 ? "rank " : "ranks ") + text;
}

/// What a transport throws when it knows that peers are gone.
struct LostPeers : std::exception {
  explicit LostPeers(std::vector<int> lost) : ranks(std::move(lost)) {}
  std::vector<int> ranks;
};

/// The error for another rank that is gone or late. That rank may itself have been waiting for a
/// third, so a rank that gets this error pauses before it ends the job, and each can say whom it
/// was waiting for.
class PeerFailure : public Error {
 public:
  using Error::Error;
};

/// All that a back end provides. Collectives, their checks and their counters are built on top.
class Transport {
 public:
  Transport(const char* name, int rank, int size) : name_(name), rank_(rank), size_(size) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  const char* name() const { return name_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Runs one round of messages, and returns the peers that had not done their part by the
  /// deadline; normally none. Several threads may call it at once, on different channels, or if one
  /// only sends and one only receives.
  virtual std::vector<int> run(Exchange& exchange, Clock::time_point deadline) = 0;

 private:
  const char* name_;
  int rank_;
  int size_;
};

/// This process's place in a job of several.
struct ProcessJob {
  std::unique_ptr<Transport> world;
  /// The ranks on this machine that may run on the same cores as this one, itself included.
  int ranks_sharing_cores = 1;
  int local_rank = 0;
  int local_size = 1;
};

}  // namespace shardgrad::detail
