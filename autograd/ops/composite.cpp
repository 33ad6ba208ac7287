#include "shardgrad/autograd/ops/composite.h"

#include <cmath>

#include "shardgrad/autograd/modes.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/normalization.h"
#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/autograd/ops/random.h"
#include "shardgrad/autograd/ops/reductions.h"

namespace shardgrad::composite {

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor product = matmul(x, weight.transpose(0, 1));
  return bias.defined() ? product + bias : product;
}

Tensor softmax(const Tensor& x, std::int64_t dim) { return exp(composite::log_softmax(x, dim)); }

Tensor log_softmax(const Tensor& x, std::int64_t dim) { return x - logsumexp(x, dim, true); }

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  return composite::rms_norm(x - mean(x, -1, true), weight, eps) + bias;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return x * rsqrt(mean(x * x, -1, true) + eps) * weight;
}

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions options) {
  const Tensor counted = targets != options.ignore_index;
  Tensor weight = ones({logits.size(1)}, {.dtype = logits.dtype(), .device = logits.device()});
  if (options.weight && options.weight->defined()) weight = options.weight->to(logits.dtype());
  while (weight.dim() < logits.dim() - 1) weight = weight.unsqueeze(-1);
  const Tensor surprise = -composite::log_softmax(logits, 1) * weight;
  const auto of_target = [&](const Tensor& x) {
    return where(counted, gather(x, 1, where(counted, targets, 0).unsqueeze(1)).squeeze(1), 0);
  };
  const double smoothing = options.label_smoothing;
  Tensor losses = of_target(surprise);
  if (smoothing > 0)
    losses = (1 - smoothing) * losses + where(counted, smoothing * mean(surprise, 1), 0);
  if (options.reduction == Reduction::none) return losses;
  const Tensor total = sum(of_target(weight.expand(logits.shape())));
  return options.reduction == Reduction::sum ? sum(losses)
                                             : sum(losses) / where(total == 0, 1, total);
}

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  const Autocast off(float32);
  const DType wide = promote_types(query.dtype(), float32);
  const auto per_query_head = [&](const Tensor& shared) {
    if (!options.enable_gqa || query.dim() < 3 || shared.dim() < 3) return shared.to(wide);
    const Tensor heads = arange(shared.full_shape()[-3], {.device = shared.device()}).unsqueeze(1);
    return index_select(
        shared.to(wide), -3,
        heads.expand({-1, query.full_shape()[-3] / shared.full_shape()[-3]}).flatten());
  };
  const double scale = options.scale.value_or(1 / std::sqrt(query.full_shape()[-1]));
  Tensor scores = matmul(query.to(wide) * scale, per_query_head(key).transpose(-2, -1));

  if (const Tensor& mask = options.attn_mask; mask.defined()) {
    scores =
        mask.dtype() == boolean ? masked_fill(scores, ~mask, -INFINITY) : scores + mask.to(wide);
  }
  if (options.is_causal) {
    const Tensor all_pairs = ones({query.full_shape()[-2], key.full_shape()[-2]},
                                  {.dtype = boolean, .device = query.device()});
    scores = masked_fill(scores, triu(all_pairs, 1), -INFINITY);
  }
  const Tensor blind = all(scores == -INFINITY, -1, true);
  const Tensor weights =
      masked_fill(shardgrad::softmax(masked_fill(scores, blind, 0), -1), blind, 0);
  return matmul(dropout(weights, options.dropout_p), per_query_head(value)).to(query.dtype());
}

}  // namespace shardgrad::composite
