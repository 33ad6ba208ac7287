#pragma once

#include "shardgrad/autograd/ops/losses.h"

// The steps that `cross_entropy` and `linear_cross_entropy` share. The targets given here must be
// whole, without a tag.
namespace shardgrad::detail {

void check_smoothing(const char* op, double smoothing);
/// The options' `weight` in the compute type of `x`; undefined if there is none.
Tensor class_weights(const char* op, const std::optional<Tensor>& weight, const Tensor& x,
                     std::int64_t classes);
/// What a mean divides by: the number of targets that are not ignored, or the sum of their weights.
/// If that is 0, the result is 1.
Tensor total_weight(const char* op, const Tensor& targets, std::int64_t ignored,
                    const Tensor& weights);
/// A loss for each target, in the compute type. The last dimension of `logits` has the classes, and
/// perhaps padding after them.
Tensor weighted_class_losses(const char* op, const Tensor& logits, std::int64_t classes,
                             const Tensor& targets, const Tensor& weights, std::int64_t ignored,
                             double smoothing);

}  // namespace shardgrad::detail
