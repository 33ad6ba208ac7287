#pragma once

#include <algorithm>

#include "shardgrad/kernels/cpu/rows.h"

namespace shardgrad::kernels::cpu {

/// Where the samples have too few heads of keys for many threads, the queries of each such head are
/// dealt out to several parts. That depends on the shapes alone, and so do the bits of the result.
struct AttentionParts {
  static constexpr std::int64_t tile_queries = 32;

  AttentionParts(const Shape& query, const Shape& key) : key_heads(key[0] * key[1]) {
    constexpr std::int64_t wanted_tasks = 32;
    constexpr std::int64_t least_tiles = 4;  // to pay for reading the keys
    if (key_heads == 0) return;
    const std::int64_t tiles = query[1] / key[1] * ceil_div(query[2], tile_queries);
    count =
        std::max<std::int64_t>(std::min(ceil_div(wanted_tasks, key_heads), tiles / least_tiles), 1);
  }

  /// Whether the parts of a head go to different threads, which then need memory for their terms.
  bool are_spread(std::int64_t threads) const {
    return count > 1 && key_heads % threads != 0 && key_heads < 4 * threads;
  }

  std::int64_t key_heads;  // of all samples
  std::int64_t count = 1;  // for each of those
};

}  // namespace shardgrad::kernels::cpu
