#pragma once

#include <algorithm>
#include <cstdint>

namespace shardgrad::detail {

/// Consecutive items of a whole.
struct Share {
  /// One of `parts` nearly equal shares; the first ones are the larger.
  static Share equal(std::int64_t total, std::int64_t part, std::int64_t parts) {
    return {total / parts * part + std::min(part, total % parts),
            total / parts + (part < total % parts ? 1 : 0)};
  }

  std::int64_t end() const { return first + count; }
  double fraction_of(std::int64_t total) const {
    return count == 0 ? 0 : static_cast<double>(count) / static_cast<double>(total);
  }
  /// An empty share of a batch gets the first sample as filler.
  Share or_filler() const { return count == 0 ? Share{0, 1} : *this; }

  std::int64_t first;
  std::int64_t count;
};

}  // namespace shardgrad::detail
