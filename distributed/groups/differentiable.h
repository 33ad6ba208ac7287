#pragma once

#include "shardgrad/distributed/groups/process_group.h"

// Communication that autograd sees. Backward communicates too, so every rank that took part must
// run it. Of a split tensor these take this rank's part, and of a sum over a split dimension this
// rank's term, and their result is an ordinary tensor. A copy between devices needs nothing from
// here: `Tensor::to` is differentiable.
namespace shardgrad::dist {

// These three are for ranks that each have a loss of their own. The gradients are those of the sum
// of the ranks' losses.

/// The sum of the ranks' tensors, as a new tensor. Backward all-reduces the gradient.
Tensor all_reduce(const Tensor& x, const ProcessGroup& group);
/// Joins the ranks' tensors, which have one shape, along `dim`. Backward is a `reduce_scatter`.
Tensor all_gather(const Tensor& x, const ProcessGroup& group, std::int64_t dim = 0);
/// This rank's equal part, along `dim`, of the sum of the ranks' tensors. Backward is an
/// `all_gather`.
Tensor reduce_scatter(const Tensor& x, const ProcessGroup& group, std::int64_t dim = 0);

// These three are for ranks that all compute the same loss, as under tensor parallelism.

/// Returns the values of `x`, which every rank has whole and uses for its own part of a layer.
/// Backward sums the ranks' gradients.
Tensor enter_parallel(const Tensor& x, const ProcessGroup& group);
/// The sum of the ranks' parts. Backward passes the gradient through.
Tensor sum_parallel(const Tensor& x, const ProcessGroup& group);
/// As `all_gather`, but backward only takes this rank's part of the gradient.
Tensor gather_parallel(const Tensor& x, const ProcessGroup& group, std::int64_t dim = 0);

/// Sends a copy, with its shape and dtype, and does not wait. The result is a scalar 0; backward
/// through it receives the gradient of `x`.
Tensor send(const Tensor& x, int destination, const ProcessGroup& group);
/// Waits for the tensor that rank `source` passed to `send`, and returns it on `device`. Backward
/// sends its gradient back.
Tensor recv(int source, const ProcessGroup& group, Device device = cpu);

}  // namespace shardgrad::dist
