#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardgrad/distributed/transport/transport.h"

namespace shardgrad::detail {

/// Connects ranks that are threads of one process. A receiver reads the sender's memory directly.
class ThreadHub : public std::enable_shared_from_this<ThreadHub> {
 public:
  explicit ThreadHub(int size) : size_(size), changed_(size) {}

  std::unique_ptr<Transport> connect(int rank);
  /// Makes every rank that waits, now or later, throw.
  void abort(int failed_rank);

 private:
  class Endpoint;
  enum class Stage : std::uint8_t { empty, posted, being_read };
  struct Mailbox {
    Bytes message;
    Stage stage = Stage::empty;
    bool receiver_waits = false;
  };

  struct Transfer {
    Message* message;
    Mailbox* mailbox;
  };
  using Lock = std::unique_lock<std::mutex>;

  void wake_peers(std::span<const Transfer> transfers);
  /// Takes what has arrived off `incoming`, and says whether there was any.
  bool collect(std::vector<Transfer>& incoming, const Exchange& exchange, Lock& lock);
  std::vector<int> run(int rank, Exchange& exchange, Clock::time_point deadline);

  int size_;
  std::mutex mutex_;
  std::vector<std::condition_variable> changed_;  // by rank, so that a message wakes only its own
  std::map<std::array<int, 3>, Mailbox> mailboxes_;  // by channel, sender and receiver
  std::optional<int> failed_rank_;
};

}  // namespace shardgrad::detail
