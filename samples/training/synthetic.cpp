#include "training/synthetic.h"

#include <random>

namespace samples {
namespace {

/// A row of `width` numbers below `limit` for each index.
sg::Tensor draw_rows(const std::vector<std::int64_t>& indices, std::int64_t width,
                     std::int64_t limit, std::uint64_t seed) {
  std::vector<std::int64_t> values;
  const std::uint64_t first = std::mt19937_64(seed)();
  for (const std::int64_t index : indices) {
    std::mt19937_64 engine(first + index);
    for (std::int64_t i = 0; i < width; ++i)
      values.push_back(static_cast<std::int64_t>(engine() % limit));
  }
  return sg::from_data(values, {-1, width});
}

}  // namespace

sg::dist::Dataset noise(std::int64_t size, std::int64_t features, std::int64_t classes,
                        std::uint64_t seed) {
  return {size, [=](const std::vector<std::int64_t>& indices) {
            return std::pair(draw_rows(indices, features, 256, seed) / 255,
                             draw_rows(indices, 1, classes, ~seed).view({-1}));
          }};
}

sg::dist::Dataset sorting_task(std::int64_t size, std::int64_t length, std::int64_t vocab,
                               std::uint64_t seed) {
  return {size, [=](const std::vector<std::int64_t>& indices) {
            const sg::Tensor sequences = draw_rows(indices, length, vocab, seed);
            return std::pair(sequences, sg::topk(sequences, length, -1, false).values);
          }};
}

}  // namespace samples
