#pragma once

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

/// The product of vectors, matrices or broadcast batches of matrices.
Tensor matmul(const Tensor& a, const Tensor& b);

enum class Activation : std::uint8_t { none, relu, gelu_tanh };

/// activation(x weightᵀ + bias), for `x` [..., in], `weight` [out, in] and `bias` [out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              Activation activation = Activation::none);

}  // namespace shardgrad
