#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

namespace shardgrad::detail {

using Bytes = std::span<std::byte>;
using Clock = std::chrono::steady_clock;

/// One round of messages, indexed by peer. An empty span is no message, and a rank sends none to
/// itself. What one rank sends, its peer expects in the same round and at the same size.
struct Exchange {
  explicit Exchange(int ranks) : sends(ranks), receives(ranks) {}

  std::vector<Bytes> sends;
  std::vector<Bytes> receives;
  /// If set, it runs when everything has arrived, and nothing else will read the data. A transport
  /// may then point `receives` at the senders' own memory instead of copying.
  std::function<void()> consume;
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

  /// Returns the peers that had not done their part by the deadline; normally none.
  virtual std::vector<int> run(Exchange& exchange, Clock::time_point deadline) = 0;

 private:
  const char* name_;
  int rank_;
  int size_;
};

}  // namespace shardgrad::detail
