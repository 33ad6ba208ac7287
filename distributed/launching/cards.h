#pragma once

#include <optional>

#include "shardgrad/distributed/transport/transport.h"

// Which card is whose. A launcher may show each process other cards, and each calls its first one
// 0, so neither their number nor their indices tell.
namespace shardgrad::detail {

struct CardChoice {
  /// Set while a job of several processes runs. Threads all see the same cards, and need none.
  static std::optional<CardChoice>& current();

  /// This rank's index of its card, or -1 unless every rank has a card of its own.
  int own = -1;
  /// The different cards that the ranks see.
  int in_job = 0;
};

/// Every rank calls it before the first collective, and rank 0 decides for all.
CardChoice choose_cards(Transport& transport, double timeout_seconds);

}  // namespace shardgrad::detail
