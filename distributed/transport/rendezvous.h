#pragma once

#include "shardgrad/distributed/transport/socket.h"

// How the processes of a job find each other. Each connects to rank 0, and hands it a "card" for
// every rank: a string that says how that rank can reach this one. Rank 0 delivers the cards, and
// then stops listening.
namespace shardgrad::detail {

inline constexpr int most_rendezvous_ranks = 1024;

struct RendezvousSettings {
  Endpoint master;
  int rank = 0;
  int world_size = 1;
  std::string job;  // the job's name; a rank that gives another name is refused
  /// Set if torchrun's agent holds the master's port. Rank 0 then takes another, and leaves its
  /// address in the agent's store, under keys that start with this.
  std::string agent_key;
  Clock::time_point deadline;
  /// The launcher says that all ranks are on this machine, so nothing need listen beyond it.
  bool one_machine = false;
};

using Fields = std::vector<std::string>;

/// `cards(host)` makes one string for each rank, given the address at which this one is reached.
/// Returns the one that each rank made for this one. It raises the limit on open files for a socket
/// to every rank.
Fields rendezvous(const RendezvousSettings& settings,
                  const std::function<Fields(const std::string& host)>& cards);

// A message is "shardgr1", its further length, and fields that each start with their own length.
// Lengths have 32 bits, little-endian, and a message has at most 1 MiB.
std::string encode_message(const Fields& fields);
/// Null until `bytes` holds a whole message. Throws as soon as the bytes cannot become one.
std::optional<Fields> decode_message(std::string_view bytes);

}  // namespace shardgrad::detail
