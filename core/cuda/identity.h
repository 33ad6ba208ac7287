#pragma once

#include <array>

namespace shardgrad::detail {

/// A card's UUID. Unlike its index, it is the same in every process.
using CardIdentity = std::array<char, 16>;

/// Asks the driver without opening the card. Only a build with CUDA defines this function.
CardIdentity identity_of_card(int index);

}  // namespace shardgrad::detail
