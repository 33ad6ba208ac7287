#include <cstdlib>

#include "shardgrad/kernels/cpu/blocked_matmul.h"
#include "shardgrad/kernels/cpu/few_rows_matmul.h"
#include "shardgrad/kernels/cpu/onednn.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/launch.h"
#include "shardgrad/kernels/matrices.h"

namespace shardgrad::kernels::cpu {
namespace {

/// The choice goes by the processor and never by timing, which would change the bits between runs.
bool prefers_onednn() {
  const char* variable = std::getenv("SHARDGRAD_MATMUL");
  const std::string_view asked = variable != nullptr ? variable : "";
  if (asked == "onednn" || asked == "own") return asked == "onednn";
  detail::check(asked.empty() || asked == "automatic",
                "SHARDGRAD_MATMUL must be automatic, onednn or own, got '{}'", asked);
#ifdef __x86_64__
  return __builtin_cpu_is("amd") == 0;
#else
  return false;
#endif
}

void multiply_with_onednn(const Matmul& kernel) {
  const Sink sums = before_activation(kernel);
  const Array& result = sums.array;
  const Array bias = cast(kernel.bias, float32);
  if (result.dtype() == kernel.a.dtype() || result.dtype() == float32) {
    onednn_matmul(kernel.a, kernel.b, sums, bias);
  } else {
    const Array wide(result.shape(), float32, result.device());
    onednn_matmul(kernel.a, kernel.b, {wide}, bias);
    write(wide, sums);
  }
  activate(kernel);
}

/// A gradient's sink has its tensor's shape, which may be another than the product's.
Array as_matrices(const Array& out, const Array& a, const Array& b) {
  Shape shape = a.shape();
  shape[-1] = b.size(-1);
  return out.defined() ? out.view(shape) : out;
}

}  // namespace

void run(const Matmul& kernel) {
  if (finish_if_empty(kernel)) return;
  static const bool onednn_preferred = prefers_onednn();
  const DType given = kernel.a.dtype();
  const DType dtype = is_floating_point(given) ? given : int64;
  const Array a = dense(kernel.a, dtype);
  const Array b = dense(kernel.b, dtype);
  const Sink out{as_matrices(kernel.out.array, a, b), kernel.out.accumulate};
  const bool with_onednn =
      onednn_preferred && onednn_multiplies(dtype) && (a.dim() == 2 || dtype == float32);
  const auto multiply = with_onednn ? multiply_with_onednn : blocked_matmul;
  if (a.dim() == 3) {
    parallel_for(a.size(0), a.size(1) * a.size(2) * b.size(2) / 16,
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t i = begin; i < end; ++i)
                     multiply({a.select(0, i), b.select(0, i), {out.array.select(0, i), out.accumulate}});
                 });
  } else if (has_few_rows(a, b)) {
    few_rows_matmul(a, b, before_activation(kernel), kernel.bias);
    activate(kernel);
  } else {
    multiply({a, b, out, kernel.bias, kernel.activation, as_matrices(kernel.pre_activation, a, b)});
  }
  sum_rows_of_a(kernel);
}

}  // namespace shardgrad::kernels::cpu
