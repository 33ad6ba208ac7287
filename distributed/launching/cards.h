#pragma once

#include <optional>

#include "shardgrad/distributed/transport/transport.h"

// Gives each rank a card. A launcher may show each process different cards, and each process
// numbers its own from 0. So neither the count nor the indices say whether two ranks see the same
// card, and the cards' identities are compared.
namespace shardgrad::detail {

struct CardChoice {
  /// Set while a job of several processes runs. Threads all see the same cards, and need none.
  static std::optional<CardChoice>& current();

  /// This rank's index of its card, or -1 unless every rank has a card of its own.
  int own = -1;
  /// The number of different cards that all ranks together see.
  int in_job = 0;
};

/// Every rank calls it before the first collective, and rank 0 decides for all.
CardChoice choose_cards(Transport& transport, double timeout_seconds);

}  // namespace shardgrad::detail
