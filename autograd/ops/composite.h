#pragma once

#include "shardgrad/autograd/ops/attention.h"
#include "shardgrad/autograd/ops/losses.h"

/// The fused ops again, written plainly from simpler ones. They are the versions to read first, and
/// the fused kernels are tested against them. They do not check their arguments.
namespace shardgrad::composite {

/// `matmul(x, weightᵀ) + bias`, where the bias is optional.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});
/// `exp(log_softmax(x, dim))`.
Tensor softmax(const Tensor& x, std::int64_t dim);
/// `x - logsumexp(x)` along `dim`.
Tensor log_softmax(const Tensor& x, std::int64_t dim);
/// `rms_norm(x - mean(x)) + bias`, over the last dimension. It needs both weight and bias.
Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps);
/// `x / sqrt(mean(x * x) + eps) * weight`, over the last dimension.
Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps);
/// Picks each target's entry of `-log_softmax(logits, 1)`. The targets must be class indices.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions options = {});
/// Attention that stores all the scores, so its memory is quadratic in the positions.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

}  // namespace shardgrad::composite
