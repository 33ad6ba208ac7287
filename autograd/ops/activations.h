#pragma once

#include "shardgrad/autograd/tensor.h"

// Activations that have a setting or a gate. elementwise.h has the others.
namespace shardgrad {
namespace ops {

/// log(1 + exp(beta x)) / beta, or x itself where beta x is above `threshold`.
Tensor softplus(const Tensor& x, double beta = 1, double threshold = 20);
/// x where that is positive, and `negative_slope * x` elsewhere.
Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
/// x where that is positive, and alpha (exp(x) - 1) elsewhere.
Tensor elu(const Tensor& x, double alpha = 1);
/// silu(gate) * up in one pass, for tensors of one shape.
Tensor swiglu(const Tensor& gate, const Tensor& up);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
