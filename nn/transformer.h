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

/// Which keys each query may not see. In a boolean mask, true hides a key: that is as in PyTorch's
/// modules, and the opposite of `scaled_dot_product_attention`. A floating-point mask is added to
/// the scores.
struct AttentionMasks {
  /// Optional: [queries, keys] or [batch * heads, queries, keys].
  Tensor attn_mask;
  /// Optional: [batch, keys]. It hides a key from all queries of its sample.
  Tensor key_padding_mask;
  /// Hides from each query the keys at later positions.
  bool is_causal = false;

  /// Lists the masks, so that hooks and strategies find them among a module's arguments.
  auto tensors() const { return std::tie(attn_mask, key_padding_mask); }
};

/// Projects queries, keys and values, attends in each of `num_heads` heads, and projects the joined
/// heads. Tensors are [batch, positions, embed_dim], as with PyTorch's `batch_first`.
class MultiheadAttention : public detail::Adaptable {
 public:
  MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads, double dropout = 0,
                     bool bias = true);
  /// Returns the output, in the shape of `query`. The attention weights are never stored.
  Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value,
                 const AttentionMasks& masks = {}) const;
  /// Causal self-attention for the positions that follow those in `cache`, without dropout.
  Tensor forward(const Tensor& x, KeyValueCache& cache) const;
  std::string extra_repr() const override;
  /// The number of heads in the whole layer, even if they are split among ranks.
  std::int64_t num_heads() const { return heads_; }

  /// [3 * embed_dim, embed_dim]: the weights for the query, the key and the value, stacked.
  Tensor& in_proj_weight;
  Tensor& in_proj_bias;     ///< [3 * embed_dim], or undefined if the layer has no bias
  Handle<Linear> out_proj;  ///< mixes the heads' results

 private:
  std::int64_t heads_;
  double dropout_;
};

/// The settings of a `TransformerEncoderLayer`, with PyTorch's names and defaults.
struct TransformerEncoderLayerOptions {
  /// The width of the feed-forward network's hidden layer.
  std::int64_t dim_feedforward = 2048;
  /// The probability of dropout: on the attention weights, on the hidden layer, and on the result
  /// of each of the two branches.
  double dropout = 0.1;
  /// The function between `linear1` and `linear2`.
  std::function<Tensor(const Tensor&)> activation = relu;
  /// What both norms add to the variance.
  double layer_norm_eps = 1e-5;
  /// Normalises before attention and the feed-forward network, instead of after each residual sum.
  bool norm_first = false;
  /// Whether the projections and the norms have biases.
  bool bias = true;
};

/// One transformer block: self-attention and then a feed-forward network, each with a residual
/// connection and a `LayerNorm`.
class TransformerEncoderLayer : public Module {
 public:
  TransformerEncoderLayer(std::int64_t d_model, std::int64_t nhead,
                          const TransformerEncoderLayerOptions& options = {});
  /// `x` is [batch, positions, d_model], and the result has its shape.
  Tensor forward(Tensor x, const AttentionMasks& masks = {}) const;

  Handle<MultiheadAttention> self_attn;  ///< gets one tensor as query, key and value
  Handle<Linear> linear1;                ///< from `d_model` to `dim_feedforward`
  Handle<Linear> linear2;                ///< from `dim_feedforward` back to `d_model`
  Handle<LayerNorm> norm1;               ///< the norm that goes with attention
  Handle<LayerNorm> norm2;               ///< the norm that goes with the feed-forward network

 private:
  TransformerEncoderLayerOptions options_;
};

}  // namespace shardgrad::nn
