#pragma once

#include "shardgrad/autograd/tensor.h"

// Under tensor, sequence and context parallelism each rank holds a part of some tensors. Such a
// tensor knows how it is split, so ops on it give the whole tensor's result, or throw. These
// functions are the ways out and back in. They are differentiable, and return a tensor that is not
// split as it is.
namespace shardgrad {
namespace ops {

bool is_split(const Tensor& x);
/// All of `x`, gathered from the ranks, which must all call this.
Tensor make_whole(const Tensor& x);
/// This rank's part of `x` as an ordinary tensor of the same `shape()`, whose memory may be read.
/// That shape has all positions, so split positions are gathered.
Tensor own_part(const Tensor& x);
/// `x`, split as `other` is. It has the shape of this rank's part of `other`, or of the whole.
Tensor split_like(const Tensor& x, const Tensor& other);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
