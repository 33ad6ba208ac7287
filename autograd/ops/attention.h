#pragma once

#include <optional>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

struct AttentionOptions {
  /// Broadcasts to [..., queries, keys]. Either bool, true where a key may be seen, or added to the
  /// scores. A query that sees no key gives 0.
  Tensor attn_mask;
  double dropout_p = 0;
  /// Query i sees keys 0 to i. It combines with a mask.
  bool is_causal = false;
  /// By default 1 / sqrt(features).
  std::optional<double> scale;
  /// Lets consecutive query heads share one head of keys and values.
  bool enable_gqa = false;
};

/// softmax(scale query keyᵀ + mask) value, for tensors [..., heads, positions, features]. Memory is
/// linear in the positions, unless the mask needs a gradient.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

}  // namespace shardgrad
