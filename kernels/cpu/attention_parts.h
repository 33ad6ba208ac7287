#pragma once

#include <algorithm>

#include "shardgrad/kernels/cpu/rows.h"

namespace shardgrad::kernels::cpu {

/// How the queries that use one head of keys are divided into parts, so that many threads have work
/// even with few samples and heads. The division depends only on the shapes, not on the number of
/// threads, so the bits of the result do not depend on the threads either.
struct AttentionParts {
  static constexpr std::int64_t tile_queries = 32;

  AttentionParts(const Shape& query, const Shape& key) : key_heads(key[0] * key[1]) {
    constexpr std::int64_t wanted_tasks = 32;
    constexpr std::int64_t least_tiles = 4;  // in a part, to be worth reading all the keys for
    if (key_heads == 0) return;
    const std::int64_t tiles = query[1] / key[1] * ceil_div(query[2], tile_queries);
    count =
        std::max<std::int64_t>(std::min(ceil_div(wanted_tasks, key_heads), tiles / least_tiles), 1);
  }

  /// Whether the parts of one head go to different threads. In backward, each part then needs its
  /// own memory for the gradients of the keys and values.
  bool are_spread(std::int64_t threads) const {
    return count > 1 && key_heads % threads != 0 && key_heads < 4 * threads;
  }

  std::int64_t key_heads;  // the heads of keys in all samples together
  std::int64_t count = 1;  // the parts of each head of keys
};

}  // namespace shardgrad::kernels::cpu
