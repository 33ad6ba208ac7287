#include "shardgrad/kernels/matrices.h"

#include "shardgrad/kernels/launch.h"

namespace shardgrad::kernels {

Array dense(const Array& x, DType dtype) {
  const std::int64_t rows = x.size(-2);
  const std::int64_t columns = x.size(-1);
  const bool column_major = rows > 1 && columns > 1 && x.stride(-2) == 1 && x.stride(-1) >= rows;
  if (column_major) return cast(x.transpose(-2, -1), dtype).transpose(-2, -1);

  const bool row_major =
      (columns == 1 || x.stride(-1) == 1) && (rows == 1 || x.stride(-2) >= columns);
  if (!row_major || x.dtype() != dtype) return clone(x, dtype);
  Shape strides = x.strides();  // a dimension of size 1 can have any stride, which BLAS refuses
  strides[-1] = 1;
  if (rows == 1) strides[-2] = columns;
  return x.as_strided(x.shape(), strides);
}

bool finish_if_empty(const Matmul& kernel) {
  if (kernel.a.numel() > 0 && kernel.b.numel() > 0) return false;
  if (const Sink sums = before_activation(kernel); sums.array.numel() > 0) {
    if (!sums.accumulate) fill(sums.array, 0);
    if (kernel.bias.defined()) write(kernel.bias, {sums.array, true});
    activate(kernel);
  }
  sum_rows_of_a(kernel);
  return true;
}

}  // namespace shardgrad::kernels
