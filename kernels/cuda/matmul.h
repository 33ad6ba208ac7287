#pragma once

#include "shardgrad/kernels/cuda/cuda.h"

// The two multipliers behind `Matmul`. Their operands are not empty and come from `dense`.
namespace shardgrad::kernels::cuda {

/// One call to cuBLASLt; false, with nothing queued, if it has no algorithm for it. `out` has the
/// operands' type or their compute type, and the optional arrays have the type of `out`.
/// `pre_activation` needs a multiple of 8 columns. `a_row_sums` is overwritten, needs a
/// column-major `a`, and excludes the other options.
[[nodiscard]] bool cublas_matmul(Gpu& gpu, const Matmul& kernel);

/// All three are int64. Overflow wraps.
void integer_matmul(Gpu& gpu, const Array& a, const Array& b, const Sink& out);

}  // namespace shardgrad::kernels::cuda
