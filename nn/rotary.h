#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardgrad/nn/module.h"

namespace shardgrad::nn {

/// Llama 3's way to a longer context. Pairs that turn fewer than `low_freq_factor` times within the
/// original context are slowed by `factor`, those that turn more than `high_freq_factor` times are
/// left alone, and those in between are blended.
struct RotaryScaling {
  double factor = 8;                     ///< what the speed of the slowest pairs is divided by
  double low_freq_factor = 1;            ///< a pair with fewer turns is slowed in full
  double high_freq_factor = 4;           ///< a pair with more turns keeps its speed
  std::int64_t original_context = 8192;  ///< the positions over which turns are counted
};

/// How fast each pair of features of a `RotaryEmbedding` turns.
struct RotaryOptions {
  /// Pair i of a head of size n turns by theta^(-2i/n) for each position.
  double theta = 10000;
  /// If set, the slow pairs are slowed further, for a context longer than the original one.
  std::optional<RotaryScaling> scaling;
};

/// Rotary positions. Turning queries and keys by angles that grow with the position makes their
/// products depend on the positions only through their distance.
/// Feature i is paired with feature i + head_size / 2, as in transformers. The module has no state
/// to save, and a model's blocks can share one.
class RotaryEmbedding : public Module {
 public:
  explicit RotaryEmbedding(std::int64_t head_size, const RotaryOptions& options = {});
  /// `x` is [batch, heads, positions, head_size], and its positions start at `first`.
  Tensor forward(const Tensor& x, std::int64_t first = 0) const;
  std::string extra_repr() const override;

 private:
  void extend_tables(std::int64_t positions, const Tensor& x) const;

  double theta_;
  std::vector<double> speeds_;
  mutable Tensor cosines_;  // [positions so far, head_size / 2]
  mutable Tensor sines_;
};

}  // namespace shardgrad::nn
