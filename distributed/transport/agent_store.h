#pragma once

#include "shardgrad/distributed/transport/socket.h"

namespace shardgrad::detail {

/// Just enough of a client of the key-value store that torchrun's agent serves on MASTER_PORT, in
/// the protocol of PyTorch 2.2 and later, to tell the ranks where rank 0 listens.
///
/// The store outlives a restart, and the agents share no number for the attempt. So each rank draws
/// a ticket, and rank 0 answers every ticket: nobody can read the address of an earlier attempt.
class AgentStore {
 public:
  /// All keys start with `prefix`.
  AgentStore(const Endpoint& where, std::string prefix, Clock::time_point deadline);

  std::string own_host() const { return socket_.local().host; }
  /// Draws a ticket, and waits for its answer.
  Endpoint ask() const;
  /// Answers the tickets that have been drawn so far.
  void answer(const Endpoint& address);

 private:
  /// Returns the new count.
  std::int64_t add_tickets(std::int64_t count) const;
  std::int64_t receive_number() const;
  void send(const std::string& bytes) const;
  std::string receive(std::size_t count) const;

  Socket socket_;
  std::string prefix_;
  Clock::time_point deadline_;
  std::int64_t answered_ = 0;
};

}  // namespace shardgrad::detail
