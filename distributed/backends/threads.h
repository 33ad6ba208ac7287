#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardgrad/distributed/backends/transport.h"

namespace shardgrad::detail {

/// Connects ranks that are threads of one process. A receiver reads the sender's memory directly.
class ThreadHub : public std::enable_shared_from_this<ThreadHub> {
 public:
  explicit ThreadHub(int size) : size_(size), mailboxes_(static_cast<std::size_t>(size) * size) {}

  std::unique_ptr<Transport> connect(int rank);
  /// Makes every rank that waits, now or later, throw.
  void abort(int failed_rank);

 private:
  class Endpoint;
  enum class Stage : std::uint8_t { empty, posted, being_read };
  struct Mailbox {
    Bytes message;
    Stage stage = Stage::empty;
  };

  Mailbox& mailbox(int from, int to) {
    return mailboxes_[static_cast<std::size_t>(from) * size_ + to];
  }
  std::vector<int> run(int rank, Exchange& exchange, Clock::time_point deadline);

  int size_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Mailbox> mailboxes_;
  std::optional<int> failed_rank_;
};

}  // namespace shardgrad::detail
