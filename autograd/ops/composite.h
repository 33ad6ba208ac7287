#pragma once

#include "shardgrad/autograd/ops/attention.h"
#include "shardgrad/autograd/ops/losses.h"

// The fused ops again, written plainly from simpler ones. They are the fused kernels' test oracles
// and the versions to read first. They do not check their arguments.
namespace shardgrad::composite {

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});
Tensor softmax(const Tensor& x, std::int64_t dim);
Tensor log_softmax(const Tensor& x, std::int64_t dim);
/// Both over the last dimension.
Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps);
Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps);
/// For [batch, classes] and class indices.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions options = {});
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

}  // namespace shardgrad::composite
