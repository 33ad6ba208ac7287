#include "shardgrad/kernels/cpu/blocked_matmul.h"
#include "shardgrad/kernels/cpu/few_rows_matmul.h"
#include "shardgrad/kernels/cpu/onednn.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/launch.h"
#include "shardgrad/kernels/matrices.h"

namespace shardgrad::kernels::cpu {
namespace {

void product_plus_bias(const Matmul& kernel) {
  if (has_few_rows(kernel.a, kernel.b))
    return few_rows_matmul(kernel.a, kernel.b, kernel.out, kernel.bias);
  const Array& result = kernel.out.array;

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
  if (finish_if_empty(kernel)) return;
  product_plus_bias({kernel.a, kernel.b, before_activation(kernel), kernel.bias});
  activate(kernel);
  sum_rows_of_a(kernel);
}

}  // namespace shardgrad::kernels::cpu
