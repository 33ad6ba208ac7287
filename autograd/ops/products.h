#pragma once

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

/// The product of vectors, matrices or broadcast batches of matrices.
Tensor matmul(const Tensor& a, const Tensor& b);

/// A function that `linear` applies to its result as a part of the same op.
enum class Activation : std::uint8_t {
  none,      ///< Leaves the result as it is.
  relu,      ///< As `relu(x)`.
  gelu_tanh  ///< As `gelu(x, "tanh")`.
};

/// activation(x weightᵀ + bias), for `x` [..., in], `weight` [out, in] and `bias` [out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              Activation activation = Activation::none);

}  // namespace shardgrad
