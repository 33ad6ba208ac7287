#pragma once

#include "shardgrad/kernels/kernels.h"

// What every back end does to a `Matmul` before it multiplies.
namespace shardgrad::kernels {

/// The matrices in `dtype`, each row-major or column-major as BLAS wants. Converting keeps the
/// order.
Array dense(const Array& x, DType dtype);

/// `x` must be a result of `dense`.
inline bool is_column_major(const Array& x) { return x.stride(-1) != 1; }

/// Where a b + bias goes when `activate` follows.
inline Sink before_activation(const Matmul& kernel) {
  return kernel.pre_activation.defined() ? Sink{kernel.pre_activation} : kernel.out;
}

/// Does the whole kernel, and returns true, if an operand has no elements: libraries refuse those.
bool finish_if_empty(const Matmul& kernel);

}  // namespace shardgrad::kernels
