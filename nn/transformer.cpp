#include "shardgrad/nn/transformer.h"

#include <cmath>

#include "shardgrad/autograd/ops/attention.h"
#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/autograd/ops/random.h"
#include "shardgrad/core/check.h"
#include "shardgrad/nn/init.h"

namespace shardgrad::nn {
namespace {

using detail::check;

Tensor additive(const Tensor& mask) {
  check(mask.dtype() == boolean || is_floating_point(mask.dtype()),
        "MultiheadAttention: a mask must be bool or floating-point, got {}", mask.dtype());
  return mask.dtype() == boolean ? where(mask, -INFINITY, 0.0) : mask;
}

/// One mask to add to the scores [batch, heads, queries, keys], or none.
Tensor merge(const AttentionMasks& masks, const Shape& scores) {
  Tensor merged;
  if (const Tensor& mask = masks.attn_mask; mask.defined()) {
    const Shape shared{scores[2], scores[3]};
    const Shape per_head{scores[0] * scores[1], scores[2], scores[3]};
    check(mask.shape() == shared || mask.shape() == per_head,
          "MultiheadAttention: attn_mask must be {} or {}, got {}", shared, per_head, mask.shape());
    merged = additive(mask.dim() == 2 ? mask : mask.reshape(scores));
  }
  if (const Tensor& mask = masks.key_padding_mask; mask.defined()) {
    const Shape expected{scores[0], scores[3]};
    check(mask.shape() == expected, "MultiheadAttention: key_padding_mask must be {}, got {}",
          expected, mask.shape());
    const Tensor padding = additive(mask).unsqueeze(1).unsqueeze(1);
    merged = merged.defined() ? merged + padding : padding;
  }
  return merged;
}

}  // namespace

MultiheadAttention::MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads,
                                       double dropout, bool bias)
    : in_proj_weight(add_parameter("in_proj_weight", Shape{3 * embed_dim, embed_dim})),
      in_proj_bias(bias ? add_parameter("in_proj_bias", Shape{3 * embed_dim})
                        : add_parameter("in_proj_bias", Tensor())),
      out_proj(add<Linear>("out_proj", embed_dim, embed_dim, bias)),
      heads_(num_heads),
      dropout_(dropout) {
  check(num_heads > 0 && embed_dim % num_heads == 0,
        "MultiheadAttention: {} heads do not divide the width {}", num_heads, embed_dim);
  check(dropout >= 0 && dropout <= 1, "MultiheadAttention: dropout must be between 0 and 1, got {}",
        dropout);
  init::xavier_uniform_(in_proj_weight);
  if (bias) init::zeros_(out_proj->bias);
}

Tensor MultiheadAttention::forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const AttentionMasks& masks) const {
  const std::int64_t width = in_proj_weight.size(1);
  check(query.dim() == 3 && key.dim() == 3 && key.shape() == value.shape() &&
            query.size(0) == key.size(0) && query.size(2) == width && key.size(2) == width,
        "MultiheadAttention: expected [batch, positions, {}], got {}, {} and {}", width,
        query.shape(), key.shape(), value.shape());

  std::vector<Tensor> projected;
  if (query.is_same(key) && key.is_same(value)) {
    projected = project(query, in_proj_weight, in_proj_bias).chunk(3, -1);
  } else {
    for (const Tensor& x : {query, key, value})
      projected.push_back(project(x, in_proj_weight, in_proj_bias, Activation::none,
                                  static_cast<int>(projected.size())));
  }
  const auto in_heads = [&](const Tensor& x, const Tensor& input) {
    return x.view({input.size(0), input.size(1), heads_, width / heads_}).transpose(1, 2);
  };
  const Tensor queries = in_heads(projected[0], query);
  Shape scores{query.size(0), heads_, query.size(1), key.size(1)};
  // If the heads are split, a mask may be given for all of them or for those that are here.
  if (const Tensor& mask = masks.attn_mask;
      mask.defined() && mask.dim() == 3 && mask.size(0) == queries.size(0) * queries.size(1))
    scores[1] = queries.size(1);
  const Tensor mixed = scaled_dot_product_attention(queries, in_heads(projected[1], key),
                                                    in_heads(projected[2], value),
                                                    {.attn_mask = merge(masks, scores),
                                                     .dropout_p = training() ? dropout_ : 0,
                                                     .is_causal = masks.is_causal});
  return out_proj(mixed.transpose(1, 2).flatten(2));
}

Tensor MultiheadAttention::forward(const Tensor& x, KeyValueCache& cache) const {
  const std::int64_t width = in_proj_weight.size(1);
  check(x.dim() == 3 && x.size(2) == width,
        "MultiheadAttention: expected [batch, positions, {}], got {}", width, x.shape());
  std::vector<Tensor> parts = project(x, in_proj_weight, in_proj_bias).chunk(3, -1);
  for (Tensor& part : parts)
    part = part.view({x.size(0), x.size(1), heads_, width / heads_}).transpose(1, 2);
  return out_proj(cache.attend(parts[0], parts[1], parts[2]).transpose(1, 2).flatten(2));
}

std::string MultiheadAttention::extra_repr() const {
  return fmt::format("embed_dim={}, num_heads={}", in_proj_weight.size(1), heads_);
}

TransformerEncoderLayer::TransformerEncoderLayer(std::int64_t d_model, std::int64_t nhead,
                                                 const TransformerEncoderLayerOptions& options)
    : self_attn(
          add<MultiheadAttention>("self_attn", d_model, nhead, options.dropout, options.bias)),
      linear1(add<Linear>("linear1", d_model, options.dim_feedforward, options.bias)),
      linear2(add<Linear>("linear2", options.dim_feedforward, d_model, options.bias)),
      norm1(add<LayerNorm>("norm1", d_model, options.layer_norm_eps, true, options.bias)),
      norm2(add<LayerNorm>("norm2", d_model, options.layer_norm_eps, true, options.bias)),
      options_(options) {}

Tensor TransformerEncoderLayer::forward(Tensor x, const AttentionMasks& masks) const {
  const auto drop = [&](const Tensor& h) { return dropout(h, options_.dropout, training()); };
  const auto attend = [&](const Tensor& h) { return drop(self_attn(h, h, h, masks)); };
  const auto feed_forward = [&](const Tensor& h) {
    return drop(linear2(drop(options_.activation(linear1(h)))));
  };
  if (options_.norm_first) {
    x = x + attend(norm1(x, NormOutput::lowered));
    return x + feed_forward(norm2(x, NormOutput::lowered));
  }
  x = norm1(x + attend(x));
  return norm2(x + feed_forward(x));
}

}  // namespace shardgrad::nn
