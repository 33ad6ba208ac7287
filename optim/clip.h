#pragma once

#include <vector>

#include "shardgrad/autograd/tensor.h"

// Sharded gradients are summed over the ranks, so every rank must call these, and all agree.
namespace shardgrad::optim {

/// The 2-norm of all the gradients together, as a float64 scalar.
Tensor grad_norm(const std::vector<Tensor>& parameters);

/// Scales the gradients down so that their norm is at most `max_norm`, and returns the norm before.
Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm);

}  // namespace shardgrad::optim
