#pragma once

#include <bit>
#include <cstdint>
#include <utility>

#include "shardgrad/core/philox.h"

namespace shardgrad::detail {

/// Element `position` of a random permutation of [0, size), without storing the permutation.
/// A Feistel network permutes the next power of four, and is repeated until it lands in range.
inline std::int64_t shuffled_index(std::int64_t position, std::int64_t size, std::uint64_t key) {
  const unsigned half_bits = std::bit_width(static_cast<std::uint64_t>(size)) / 2 + 1;
  const std::uint64_t mask = (std::uint64_t{1} << half_bits) - 1;
  auto index = static_cast<std::uint64_t>(position);
  do {
    std::uint64_t left = index >> half_bits;
    std::uint64_t right = index & mask;
    for (std::uint64_t round = 0; round < 8; ++round) {
      left = std::exchange(right, left ^ (derive_key(key, right << 3U | round) & mask));
    }
    index = left << half_bits | right;
  } while (std::cmp_greater_equal(index, size));
  return static_cast<std::int64_t>(index);
}

}  // namespace shardgrad::detail
