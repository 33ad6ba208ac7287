#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace shardgrad::kernels::cpu {

/// Waking the other threads costs about as much as this many simple operations on elements.
inline constexpr std::int64_t parallel_threshold = 16384;

/// How many threads a loop may use. It is 1 inside another parallel loop.
int available_threads();

/// Calls `body` on each of [0, count). A thread starts with an equal share of neighbouring tasks,
/// whose data it is likely to have in cache, and then helps with what is left of the others'.
void for_each_task(std::int64_t count, const std::function<void(std::int64_t)>& body);

/// Calls `body(begin, end)` on parts of [0, count), in parallel if the items, of `cost` elements
/// each, are worth it. An exception reaches the caller.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t cost, const Body& body) {
  if (count > 1 && cost >= parallel_threshold / count && available_threads() > 1) {
    // Long loops have several parts for each thread, so that a slow core holds up nobody.
    const std::int64_t threads = available_threads();
    const std::int64_t each =
        std::clamp<std::int64_t>(count / threads * cost / (16 * parallel_threshold), 1, 8);
    const std::int64_t parts = std::min(count, threads * each);
    const auto run_part = [&](std::int64_t part) {
      body(count * part / parts, count * (part + 1) / parts);
    };
    for_each_task(parts, std::cref(run_part));
  } else if (count > 0) {
    body(0, count);
  }
}

/// Cuts `items` runs of elements, of `length(item)` each, into blocks of at most `block`, and calls
/// `body(item, first element, elements, number of the block)` for each, in parallel.
template <class Length, class Body>
void parallel_for_blocks(std::int64_t items, std::int64_t block, const Length& length,
                         const Body& body) {
  std::int64_t blocks = 0;
  for (std::int64_t item = 0; item < items; ++item) blocks += (length(item) + block - 1) / block;
  parallel_for(blocks, block, [&](std::int64_t begin, std::int64_t end) {
    std::int64_t skipped = 0;
    for (std::int64_t item = 0; skipped < end; ++item) {
      const std::int64_t size = length(item);
      const std::int64_t next = skipped + (size + block - 1) / block;
      for (std::int64_t number = std::max(begin, skipped); number < std::min(end, next); ++number) {
        const std::int64_t first = (number - skipped) * block;
        body(item, first, std::min(block, size - first), number);
      }
      skipped = next;
    }
  });
}

}  // namespace shardgrad::kernels::cpu
