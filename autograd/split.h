#pragma once

#include "shardgrad/autograd/tensor.h"

// Under tensor, sequence and context parallelism each rank holds a part of some tensors. Such a
// tensor knows how it is split, so ops on it give the whole tensor's result, or throw. These
// functions convert between split tensors and ordinary ones, and are differentiable. Where nothing
// is split, they return `x` unchanged.
namespace shardgrad {
namespace ops {

/// Whether tensor, sequence or context parallelism has left this rank only a part of `x`.
bool is_split(const Tensor& x);
/// All of `x`, gathered from the ranks, which must all call this.
Tensor make_whole(const Tensor& x);
/// This rank's part of `x` as an ordinary tensor of the same `shape()`, whose memory may be read.
/// `shape()` counts all positions of a sequence, so if those are split, they are gathered and every
/// rank must call this.
Tensor own_part(const Tensor& x);
/// `x`, split as `other` is. `x` has the shape of this rank's part of `other`, or of the whole.
Tensor split_like(const Tensor& x, const Tensor& other);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
