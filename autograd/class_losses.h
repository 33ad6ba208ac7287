#pragma once

#include "shardgrad/autograd/ops/losses.h"

// The steps that `cross_entropy` and `linear_cross_entropy` share. Targets have no tag.
namespace shardgrad::detail {

void check_smoothing(const char* op, double smoothing);
/// The options' `weight` in the compute type of `x`; undefined if there is none.
Tensor class_weights(const char* op, const std::optional<Tensor>& weight, const Tensor& x,
                     std::int64_t classes);
/// What a mean divides by: the targets that count, or their weights. If none counts, it is 1.
Tensor total_weight(const char* op, const Tensor& targets, std::int64_t ignored,
                    const Tensor& weights);
/// A loss for each target, in the compute type. The last dimension of `logits` has the classes, and
/// perhaps padding after them.
Tensor weighted_class_losses(const char* op, const Tensor& logits, std::int64_t classes,
                             const Tensor& targets, const Tensor& weights, std::int64_t ignored,
                             double smoothing);

}  // namespace shardgrad::detail
