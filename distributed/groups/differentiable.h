#pragma once

#include "shardgrad/distributed/groups/process_group.h"

// Communication that autograd sees. Backward communicates too, so every rank that took part must
// run it. Of a split tensor these take this rank's part, and of a sum over a split dimension this
// rank's term, and their result is an ordinary tensor. A copy between devices needs nothing from
// here: `Tensor::to` is differentiable.
namespace shardgrad::dist {

// For ranks that each have a loss of their own. Gradients are those of the losses' sum.

Tensor all_reduce(const Tensor& x, const ProcessGroup& group);
/// Joins the ranks' tensors, which have one shape, along `dim`.
Tensor all_gather(const Tensor& x, const ProcessGroup& group, std::int64_t dim = 0);
/// This rank's equal part, along `dim`, of the sum.
Tensor reduce_scatter(const Tensor& x, const ProcessGroup& group, std::int64_t dim = 0);

// For ranks that all compute the same loss, as under tensor parallelism.

/// `x` itself, which all ranks have and each uses for its part. Backward sums the gradients.
Tensor enter_parallel(const Tensor& x, const ProcessGroup& group);
/// The sum of the ranks' parts. Backward passes the gradient through.
Tensor sum_parallel(const Tensor& x, const ProcessGroup& group);
/// As `all_gather`, but backward only takes this rank's part of the gradient.
Tensor gather_parallel(const Tensor& x, const ProcessGroup& group, std::int64_t dim = 0);

/// Sends a copy, with its shape and dtype, and does not wait. The result is a scalar 0; backward
/// through it receives the gradient of `x`.
Tensor send(const Tensor& x, int destination, const ProcessGroup& group);
/// What `send` sent. Backward sends its gradient back.
Tensor recv(int source, const ProcessGroup& group, Device device = cpu);

}  // namespace shardgrad::dist
