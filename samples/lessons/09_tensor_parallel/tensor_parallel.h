#pragma once

#include "grading/lesson.h"

// Every rank of `world` calls these functions together, and all compute the same loss from the same
// samples. Tensors are float32. Neither an argument nor a gradient need be contiguous, and no
// function may change its arguments.

/// The block `linear(gelu(linear(x, up_weight, up_bias)), down_weight, down_bias)`, or a rank's
/// share of it, which has only some of the hidden features.
struct FeedForward {
  Tensor up_weight;    ///< [hidden, width]
  Tensor up_bias;      ///< [hidden]
  Tensor down_weight;  ///< [width, hidden]
  Tensor down_bias;    ///< [width]
};

/// Has the value of `x`, which is the same on all ranks. Backward gives `x` the sum of the ranks'
/// gradients, with one all-reduce.
Tensor enter(const Tensor& x, const ProcessGroup& world);

/// The sum of the ranks' `part`, with one all-reduce. Backward gives `part` the gradient of that
/// sum, and sends nothing.
Tensor leave(const Tensor& part, const ProcessGroup& world);

/// This rank's share of `whole`, without communication. The ranks take consecutive hidden features,
/// in the order of the ranks. Their numbers differ by at most 1, the first ranks have the larger,
/// and some may be 0. Every rank has all of `down_bias`. The four tensors are leaves that need
/// gradients, and they neither share the memory of `whole` nor keep it alive.
FeedForward take_share(const FeedForward& whole, const ProcessGroup& world);

/// What the whole block gives for `x` [..., width], on every rank, from the ranks' shares. Backward
/// gives `x` and `down_bias` their whole gradients on every rank, and the other three tensors their
/// shares of theirs. It must work however the hidden features are divided.
Tensor split_forward(const FeedForward& share, const Tensor& x, const ProcessGroup& world);
