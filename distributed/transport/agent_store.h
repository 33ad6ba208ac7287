#pragma once

#include "shardgrad/distributed/transport/socket.h"

namespace shardgrad::detail {

/// Just enough of a client of the key-value store that torchrun's agent serves on MASTER_PORT, in
/// the protocol of PyTorch 2.2 and later.
class AgentStore {
 public:
  AgentStore(const Endpoint& where, Clock::time_point deadline);

  std::string own_host() const { return socket_.local().host; }
  void publish(const std::string& key, const Endpoint& value) const;
  /// Waits until it has been published.
  Endpoint look_up(const std::string& key) const;

 private:
  void send(const std::string& bytes) const;
  std::string receive(std::size_t count) const;

  Socket socket_;
  Clock::time_point deadline_;
};

}  // namespace shardgrad::detail
