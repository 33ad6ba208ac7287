#include "shardgrad/kernels/cpu/blocked_matmul.h"
#include "shardgrad/kernels/cpu/onednn.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/launch.h"

namespace shardgrad::kernels::cpu {
namespace {

/// The matrices in `dtype`, each row-major or column-major as BLAS wants. Converting keeps the
/// order.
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

void product_plus_bias(const Matmul& kernel) {
  const Array& result = kernel.out.array;
  if (result.numel() == 0) return;
  if (kernel.a.size(-1) == 0) {
    if (!kernel.out.accumulate) fill(result, 0);
    if (kernel.bias.defined()) write(kernel.bias, {result, true});
    return;
  }

  // What the CPU cannot multiply is widened first, which gives the same products.
  const bool batched = result.dim() == 3;
  const DType wide = detail::compute_type(kernel.a.dtype());
  const DType dtype = !batched && onednn_multiplies(kernel.a.dtype()) ? kernel.a.dtype() : wide;
  const Array a = dense(kernel.a, dtype);
  const Array b = dense(kernel.b, dtype);
  const Array bias = cast(kernel.bias, wide);
  const bool direct = result.dtype() == dtype || result.dtype() == wide;
  const Sink out = direct ? Sink{result.view(result.shape()), kernel.out.accumulate}
                          : Sink{Array(result.shape(), wide, result.device())};
  const auto multiply = onednn_multiplies(dtype) ? onednn_matmul : blocked_matmul;
  if (batched) {
    parallel_for(a.size(0), a.size(1) * a.size(2) * b.size(2) / 16,
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t i = begin; i < end; ++i) {
                     multiply(a.select(0, i), b.select(0, i),
                              {out.array.select(0, i), out.accumulate}, bias);
                   }
                 });
  } else {
    multiply(a, b, out, bias);
  }
  if (!direct) write(out.array, kernel.out);
}

}  // namespace

void run(const Matmul& kernel) {
  const Sink sums = kernel.pre_activation.defined() ? Sink{kernel.pre_activation} : kernel.out;
  product_plus_bias({kernel.a, kernel.b, sums, kernel.bias});
  activate(kernel);
  sum_rows_of_a(kernel);
}

}  // namespace shardgrad::kernels::cpu
