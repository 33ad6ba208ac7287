#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <tuple>

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/nn/key_value_cache.h"
#include "shardgrad/nn/layers.h"

// Tensors are [batch, positions, features], as with PyTorch's batch_first.
namespace shardgrad::nn {

/// As in PyTorch's modules, and unlike in `scaled_dot_product_attention`, true hides a key.
/// Floating-point masks are added to the scores.
struct AttentionMasks {
  /// [queries, keys] or [batch * heads, queries, keys].
  Tensor attn_mask;
  /// [batch, keys].
  Tensor key_padding_mask;
  bool is_causal = false;

  auto tensors() const { return std::tie(attn_mask, key_padding_mask); }
};

class MultiheadAttention : public detail::Adaptable {
 public:
  MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads, double dropout = 0,
                     bool bias = true);
  /// Returns the output alone: the attention weights are never stored.
  Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value,
                 const AttentionMasks& masks = {}) const;
  /// Causal self-attention for the positions that follow those in `cache`, without dropout.
  Tensor forward(const Tensor& x, KeyValueCache& cache) const;
  std::string extra_repr() const override;
  std::int64_t num_heads() const { return heads_; }

  Tensor& in_proj_weight;  ///< those of the query, the key and the value, stacked
  Tensor& in_proj_bias;
  Handle<Linear> out_proj;

 private:
  std::int64_t heads_;
  double dropout_;
};

struct TransformerEncoderLayerOptions {
  std::int64_t dim_feedforward = 2048;
  double dropout = 0.1;
  std::function<Tensor(const Tensor&)> activation = relu;
  double layer_norm_eps = 1e-5;
  /// Normalises before attention and the feed-forward network, instead of after each residual sum.
  bool norm_first = false;
  bool bias = true;
};

class TransformerEncoderLayer : public Module {
 public:
  TransformerEncoderLayer(std::int64_t d_model, std::int64_t nhead,
                          const TransformerEncoderLayerOptions& options = {});
  Tensor forward(Tensor x, const AttentionMasks& masks = {}) const;

  Handle<MultiheadAttention> self_attn;
  Handle<Linear> linear1;
  Handle<Linear> linear2;
  Handle<LayerNorm> norm1;
  Handle<LayerNorm> norm2;

 private:
  TransformerEncoderLayerOptions options_;
};

}  // namespace shardgrad::nn
