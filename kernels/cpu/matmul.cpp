#include <cstdlib>

#include "shardgrad/kernels/cpu/blocked_matmul.h"
#include "shardgrad/kernels/cpu/few_rows_matmul.h"
#include "shardgrad/kernels/cpu/onednn.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/launch.h"
#include "shardgrad/kernels/matrices.h"
#include "shardgrad/kernels/same_bits.h"

namespace shardgrad::kernels::cpu {
namespace {

std::string_view asked_for() {
  const char* variable = std::getenv("SHARDGRAD_MATMUL");
  const std::string_view asked = variable != nullptr && *variable != 0 ? variable : "automatic";
  detail::check(asked == "automatic" || asked == "onednn" || asked == "own",
                "SHARDGRAD_MATMUL must be automatic, onednn or own, got '{}'", asked);
  return asked;
}

/// Chooses between oneDNN and the library's own product by shape and processor. Choosing by timing
/// would change the bits between runs. oneDNN wins on small shapes, and on Intel's processors.
bool suits_onednn(const Array& a, const Array& b) {
  static const std::string asked(asked_for());
  if (!onednn_multiplies(a.dtype()) || (a.dim() == 3 && a.dtype() != float32)) return false;
  if (same_bits_asked()) return false;  // oneDNN divides the depth among its threads
  if (asked != "automatic") return asked == "onednn";
#ifdef __x86_64__
  if (__builtin_cpu_is("amd") == 0) return true;
#endif
  return std::min({a.size(-2), a.size(-1), b.size(-1)}) < 256;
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

/// Views `out` in the product's shape. A gradient's sink has its tensor's shape, which may differ.
Array as_matrices(const Array& out, const Array& a, const Array& b) {
  Shape shape = a.shape();
  shape[-1] = b.size(-1);
  return out.defined() ? out.view(shape) : out;
}

}  // namespace

void run(const Matmul& kernel) {
  if (finish_if_empty(kernel)) return;
  const DType given = kernel.a.dtype();
  const DType dtype = is_floating_point(given) ? given : int64;
  const Array a = dense(kernel.a, dtype);
  const Array b = dense(kernel.b, dtype);
  const Sink out{as_matrices(kernel.out.array, a, b), kernel.out.accumulate};
  const auto multiply = suits_onednn(a, b) ? multiply_with_onednn : blocked_matmul;
  if (a.dim() == 3) {
    parallel_for(
        a.size(0), a.size(1) * a.size(2) * b.size(2) / 16,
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
