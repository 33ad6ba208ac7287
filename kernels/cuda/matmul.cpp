#include "shardgrad/kernels/cuda/matmul.h"

#include "shardgrad/core/cuda.h"
#include "shardgrad/kernels/cuda/vendor_alignment.h"
#include "shardgrad/kernels/launch.h"
#include "shardgrad/kernels/matrices.h"
#include "shardgrad/kernels/rounded_weights.h"

namespace shardgrad::kernels::cuda {
namespace {

/// With a side shorter than this, padding an operand costs about as much time as it saves.
constexpr std::int64_t least_padded_side = 256;
/// The batch becomes a dimension of cuBLASLt's grid, which CUDA limits to this size.
constexpr std::int64_t largest_batch = 65535;

bool on_tensor_cores(DType dtype) {
  return element_size(dtype) == 2 || (dtype == float32 && shardgrad::cuda::allow_tf32());
}

bool can_write(DType operands, DType out) {
  return out == operands || out == detail::compute_type(operands);
}

/// Whether each row of a matrix, or each column if it is column-major, is a run of whole accesses.
bool is_aligned(const Array& x) {
  const Array lines = is_column_major(x) ? x.transpose(0, 1) : x;
  const std::int64_t unit = access_bytes / element_size(x.dtype());
  return starts_aligned(x) && lines.size(1) % unit == 0 && lines.stride(0) % unit == 0;
}

/// Without alignment, tensor cores run at a fraction of their speed. GPT-2's 50,257 logits are the
/// common case.
bool needs_padding(const Array& a, const Array& b, const Array& out) {
  return a.dim() == 2 && on_tensor_cores(a.dtype()) &&
         std::min({a.size(0), a.size(1), b.size(1)}) >= least_padded_side &&
         !(is_aligned(a) && is_aligned(b) && is_aligned(out));
}

/// The matrix, aligned and in the same order, with zeros below it and to its right.
Array padded(const Array& x, std::int64_t rows, std::int64_t columns) {
  if (x.shape() == Shape{rows, columns} && is_aligned(x)) return x;
  if (is_column_major(x)) return padded(x.transpose(0, 1), columns, rows).transpose(0, 1);
  Array whole({rows, columns}, x.dtype(), x.device());
  const Array top = whole.narrow(0, 0, x.size(0));
  copy(x, top.narrow(1, 0, x.size(1)));
  if (columns > x.size(1)) fill(top.narrow(1, x.size(1), columns - x.size(1)), 0);
  if (rows > x.size(0)) fill(whole.narrow(0, x.size(0), rows - x.size(0)), 0);
  return whole;
}

/// The optional bias as an epilogue reads it.
Array epilogue_bias(const Array& bias, DType dtype) {
  Array converted = rounded(bias, dtype);
  return !bias.defined() || starts_aligned(converted) ? converted : clone(converted, dtype);
}

void multiply(Gpu& gpu, const Array& a, const Array& b, const Sink& out) {
  if (a.dtype() == int64) return integer_matmul(gpu, a, b, out);
  if (a.dim() == 3 && a.size(0) > largest_batch) {
    for (std::int64_t first = 0; first < a.size(0); first += largest_batch) {
      const std::int64_t count = std::min(largest_batch, a.size(0) - first);
      multiply(gpu, a.narrow(0, first, count), b.narrow(0, first, count),
               {out.array.narrow(0, first, count), out.accumulate});
    }
    return;
  }
  if (cublas_matmul(gpu, {a, b, out})) return;

  // The last resort is what every BLAS has: fresh matrices, all of one wide type.
  const DType wide = detail::compute_type(a.dtype());
  const Array result(out.array.shape(), wide, a.device());
  detail::check(cublas_matmul(gpu, {clone(a, wide), clone(b, wide), {result}}),
                "matmul: cuBLASLt has no algorithm for {} by {} in {}", a.shape(), b.shape(),
                a.dtype());
  write(result, out);
}

void multiply_and_add(Gpu& gpu, const Array& a, const Array& b, const Array& bias,
                      const Sink& out) {
  if (!bias.defined()) return multiply(gpu, a, b, out);
  if (is_floating_point(a.dtype()) &&
      cublas_matmul(gpu, {a, b, out, epilogue_bias(bias, out.array.dtype())}))
    return;
  write(bias, out);  // first, so that the sum is rounded only once
  multiply(gpu, a, b, {out.array, true});
}

/// Only the sides along which some matrix is contiguous have to grow.
void multiply_padded(Gpu& gpu, const Array& a, const Array& b, const Array& bias, const Sink& out) {
  const auto grown = [&](std::int64_t side, bool contiguous) {
    return detail::round_up(side, contiguous ? access_bytes / element_size(a.dtype()) : 1);
  };
  const std::int64_t rows = grown(a.size(0), is_column_major(a));
  const std::int64_t depth = grown(a.size(1), !is_column_major(a) || is_column_major(b));
  const std::int64_t columns = grown(b.size(1), true);
  const bool direct = out.array.shape() == Shape{rows, columns} && starts_aligned(out.array);
  const Sink sums = direct ? out : Sink{Array({rows, columns}, out.array.dtype(), a.device())};
  multiply_and_add(gpu, padded(a, rows, depth), padded(b, depth, columns),
                   bias.defined() ? padded(bias.view({1, b.size(1)}), 1, columns).flat() : bias,
                   sums);
  if (!direct) write(sums.array.narrow(0, 0, a.size(0)).narrow(1, 0, b.size(1)), out);
}

void product_plus_bias(Gpu& gpu, const Array& a, const Array& b, const Array& bias,
                       const Sink& out) {
  if (!can_write(a.dtype(), out.array.dtype())) {
    const Array wide(out.array.shape(), detail::compute_type(a.dtype()), a.device());
    product_plus_bias(gpu, a, b, bias, {wide});
    return write(wide, out);
  }
  (needs_padding(a, b, out.array) ? multiply_padded : multiply_and_add)(gpu, a, b, bias, out);
}

bool fuse_activation(Gpu& gpu, const Array& a, const Array& b, const Matmul& kernel) {
  // The accuracy of the epilogue's tanh is not documented, so full precision keeps ours.
  if (kernel.activation == Epilogue::gelu_tanh && !on_tensor_cores(a.dtype())) return false;
  const Array& kept = kernel.pre_activation;
  if (kept.defined() && (kept.size(1) % 8 != 0 || !starts_aligned(kept))) return false;
  return cublas_matmul(gpu, {a, b, kernel.out, epilogue_bias(kernel.bias, kernel.out.array.dtype()),
                             kernel.activation, kept});
}

bool fuse_row_sums(Gpu& gpu, const Array& a, const Array& b, const Matmul& kernel) {
  if (!is_column_major(a) || kernel.bias.defined()) return false;
  // The epilogue can only overwrite, and only in the type of the product.
  const Sink& target = kernel.a_row_sums;
  const DType dtype = kernel.out.array.dtype();
  if (element_size(dtype) < element_size(target.array.dtype())) return false;
  const bool direct =
      !target.accumulate && target.array.dtype() == dtype && starts_aligned(target.array);
  const Sink sums{direct ? target.array : Array(target.array.shape(), dtype, a.device())};
  if (!cublas_matmul(gpu, {.a = a, .b = b, .out = kernel.out, .a_row_sums = sums})) return false;
  if (!direct) write(sums.array, target);
  return true;
}

/// Does the whole kernel with an epilogue that goes beyond the bias, or does nothing.
bool fuse(Gpu& gpu, const Array& a, const Array& b, const Matmul& kernel) {
  const bool activates = kernel.activation != Epilogue::identity;
  const bool sums_rows = kernel.a_row_sums.array.defined();
  if (activates == sums_rows) return false;  // no epilogue does both
  if (!is_floating_point(a.dtype()) || !can_write(a.dtype(), kernel.out.array.dtype()) ||
      needs_padding(a, b, kernel.out.array))
    return false;
  return activates ? fuse_activation(gpu, a, b, kernel) : fuse_row_sums(gpu, a, b, kernel);
}

}  // namespace

void run(Gpu& gpu, const Matmul& kernel) {
  // Only products refuse bfloat16 on an older card. It can still store and convert the type, as
  // loading a model's weights needs.
  const detail::GpuProperties& card = gpu.properties();
  detail::check(kernel.a.dtype() != bfloat16 || card.compute_capability >= 80,
                "matmul: {} has compute capability {}.{}, and bfloat16 needs 8.0; use float16 "
                "(--precision fp16) or float32",
                card.name, card.compute_capability / 10, card.compute_capability % 10);
  if (finish_if_empty(kernel)) return;
  const DType dtype = is_floating_point(kernel.a.dtype()) ? kernel.a.dtype() : int64;
  const Array a = dense(kernel.a, dtype);
  const Array b = dense(kernel.b, dtype);
  if (fuse(gpu, a, b, kernel)) return;
  product_plus_bias(gpu, a, b, kernel.bias, before_activation(kernel));
  activate(kernel);
  sum_rows_of_a(kernel);
}

}  // namespace shardgrad::kernels::cuda
