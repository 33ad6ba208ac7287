#pragma once

#include <vector>

#include "shardgrad/autograd/tensor.h"

// The squares of sharded gradients are summed over the ranks, so every rank must call these
// functions, and all ranks get the same result.
namespace shardgrad::optim {

/// The 2-norm of all the gradients together, as a float64 scalar. With sharded parameters, every
/// rank must call it.
Tensor grad_norm(const std::vector<Tensor>& parameters);

/// Scales the gradients down so that their `grad_norm` is at most `max_norm`, and returns the norm
/// that they had before.
Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm);

}  // namespace shardgrad::optim
