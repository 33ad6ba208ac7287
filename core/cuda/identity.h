#pragma once

#include <array>

namespace shardgrad::detail {

/// A card's UUID. Unlike its index, it is the same in every process.
using CardIdentity = std::array<char, 16>;

/// It does not open the card. Only a build with CUDA has it.
CardIdentity identity_of_card(int index);

}  // namespace shardgrad::detail
