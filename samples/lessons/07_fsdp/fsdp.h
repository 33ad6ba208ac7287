#pragma once

#include "grading/lesson.h"

// Weights of which each rank keeps one shard. Every rank of `world` calls these functions together.
// Weights, shards and their gradients are float32 tensors of one dimension. No function changes its
// arguments.
//
// On N ranks, each shard of a whole of `length` elements has length / N elements, rounded up. The
// shards, joined in rank order, are the whole followed by zeros. `length` is at least 1.

/// This rank's shard of `whole`, in memory of its own. It sends nothing. The result needs no
/// gradient, even if `whole` does.
Tensor take_shard(const Tensor& whole, const ProcessGroup& world);

/// The whole, without the padding, from every rank's `shard`. Autograd does not see this.
Tensor gather(const Tensor& shard, std::int64_t length, const ProcessGroup& world);

/// This rank's shard of the mean of the ranks' `whole`, which need not be contiguous.
Tensor scatter_mean(const Tensor& whole, const ProcessGroup& world);

/// As `gather`, but differentiable. As soon as backward has the gradient of the result, it adds
/// this rank's shard of that gradient's mean over the ranks to the gradient of `shard`.
Tensor gather_weights(const Tensor& shard, std::int64_t length, const ProcessGroup& world);

/// Computes on `x` with the whole `weights`. Its ops may save activations for backward, and
/// contiguous views of any part of `weights`, with any number of dimensions.
using Layer = std::function<Tensor(const Tensor& weights, const Tensor& x)>;

/// ZeRO: the layer saves views of the gathered weights, so those stay until its backward.
inline Tensor zero_layer(const Layer& layer, const Tensor& shard, std::int64_t length,
                         const Tensor& x, const ProcessGroup& world) {
  return layer(gather_weights(shard, length, world), x);
}

/// FSDP: the same result and gradients, but the gathered weights are freed on return. Backward
/// gathers them again, and frees them when it has passed the layer. `layer` is called only once.
Tensor fsdp_layer(const Layer& layer, const Tensor& shard, std::int64_t length, const Tensor& x,
                  const ProcessGroup& world);
