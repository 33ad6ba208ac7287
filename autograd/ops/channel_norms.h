#pragma once

#include <cstdint>
#include <functional>

#include "shardgrad/autograd/tensor.h"

// Norms of [batch, channels, ...]. The weight and the bias are optional, and like the running
// statistics have one value for each channel. A split input is gathered first.
namespace shardgrad {

/// Returns the sum of a tensor over the ranks that share a batch.
using RankSum = std::function<Tensor(const Tensor&)>;

namespace ops {

/// Normalises each sample of `x` [batch, channels, ...] over each of `num_groups` groups of
/// channels. The optional weight and bias have one value for each channel.
Tensor group_norm(const Tensor& x, std::int64_t num_groups, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);

/// Normalises each channel of `x` [batch, channels, ...] with the running statistics. In `training`
/// it uses the batch's statistics instead, and moves the running ones, if there are any, towards
/// them by `momentum`. The batch is `x` alone, unless `sum_over_ranks` is given to include other
/// ranks' samples; `nn::BatchNorm` gives it. The result keeps the dtype of `x` under autocast too.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight = {}, const Tensor& bias = {}, bool training = false,
                  double momentum = 0.1, double eps = 1e-5, const RankSum& sum_over_ranks = {});

}  // namespace ops
using namespace ops;

}  // namespace shardgrad
