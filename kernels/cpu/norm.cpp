#include <optional>
#include <vector>

#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"
#include "shardgrad/kernels/launch.h"

namespace shardgrad::kernels::cpu {
namespace {

template <class T>
std::vector<T> values_or(const Array& optional, std::int64_t n, T absent) {
  std::vector<T> values(n, absent);
  if (optional.defined()) copy_in(Strand(optional), n, values.data());
  return values;
}

template <class T>
void forward(const Norm& kernel) {
  const std::int64_t n = kernel.x.size(1);
  const std::vector<T> weights = values_or<T>(kernel.weight, n, 1);
  const std::vector<T> biases = values_or<T>(kernel.bias, n, 0);
  const T* weight = weights.data();
  const T* bias = biases.data();
  T* stats = kernel.stats.data<T>();
  parallel_for(kernel.x.size(0), 2 * n, [&](std::int64_t begin, std::int64_t end) {
    Rows<T> inputs(kernel.x, n);
    Rows<T> outputs(kernel.out, n);
    for (std::int64_t row = begin; row < end; ++row) {
      const T* x = inputs.read(row);
      T* y = outputs.draft(row);
      // Two passes: E[x²] - E[x]² would cancel when the mean is large.
      const T mean = kernel.centred ? simd_sum<T>(n, [=](std::int64_t i) { return x[i]; }) / n : 0;
      const T squares =
          simd_sum<T>(n, [=](std::int64_t i) { return (x[i] - mean) * (x[i] - mean); });
      const T scale = 1 / std::sqrt(squares / n + static_cast<T>(kernel.eps));
      simd_for<T>(n, [=](std::int64_t i) { y[i] = (x[i] - mean) * scale * weight[i] + bias[i]; });
      outputs.commit(row);
      stats[2 * row] = mean;
      stats[2 * row + 1] = scale;
    }
  });
}

/// Rows [begin, end) of the input's gradient, and their share of the weight's and the bias's.
template <class T>
void backward_rows(const NormBackward& kernel, const T* weight, std::int64_t begin,
                   std::int64_t end, T* weight_grad, T* bias_grad) {
  const std::int64_t n = kernel.x.size(1);
  const T* stats = kernel.stats.data<T>();
  Rows<T> inputs(kernel.x, n);
  Rows<T> grads(kernel.grad, n);
  std::optional<Rows<T>> outputs;
  if (kernel.x_grad.array.defined())
    outputs.emplace(kernel.x_grad.array, n, kernel.x_grad.accumulate);
  std::fill_n(weight_grad, n, 0);
  std::fill_n(bias_grad, n, 0);
  for (std::int64_t row = begin; row < end; ++row) {
    const T* x = inputs.read(row);
    const T* grad = grads.read(row);
    const T mean = stats[2 * row];
    const T scale = stats[2 * row + 1];
    const auto normalised = [=](std::int64_t i) { return (x[i] - mean) * scale; };
    const auto weighted = [=](std::int64_t i) { return grad[i] * weight[i]; };
    simd_for<T>(n, [=](std::int64_t i) {
      weight_grad[i] += grad[i] * normalised(i);
      bias_grad[i] += grad[i];
    });
    if (!outputs) continue;
    const T through_mean = kernel.centred ? simd_sum<T>(n, weighted) / n : 0;
    const T through_scale =
        simd_sum<T>(n, [=](std::int64_t i) { return weighted(i) * normalised(i); }) / n;
    T* out = outputs->draft(row);
    simd_for<T>(n, [=](std::int64_t i) {
      out[i] = scale * (weighted(i) - through_mean - normalised(i) * through_scale);
    });
    outputs->commit(row);
  }
}

template <class T>
void backward(const NormBackward& kernel) {
  constexpr std::int64_t chunk = 16;  // rows per partial sum, however many threads there are
  const std::int64_t rows = kernel.x.size(0);
  const std::int64_t n = kernel.x.size(1);
  const std::int64_t chunks = ceil_div(rows, chunk);
  const std::vector<T> weight = values_or<T>(kernel.weight, n, 1);
  const Array weight_parts({1, chunks, n}, dtype_of<T>, kernel.x.device());
  const Array bias_parts({1, chunks, n}, dtype_of<T>, kernel.x.device());
  parallel_for(chunks, 2 * chunk * n, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t part = begin; part < end; ++part) {
      backward_rows(kernel, weight.data(), part * chunk, std::min(rows, (part + 1) * chunk),
                    weight_parts.data<T>() + part * n, bias_parts.data<T>() + part * n);
    }
  });
  if (kernel.weight_grad.array.defined()) run(Sum{weight_parts, kernel.weight_grad});
  if (kernel.bias_grad.array.defined()) run(Sum{bias_parts, kernel.bias_grad});
}

}  // namespace

void run(const Norm& kernel) {
  with_real(kernel.stats.dtype(), [&]<class T>() { forward<T>(kernel); });
}

void run(const NormBackward& kernel) {
  with_real(kernel.stats.dtype(), [&]<class T>() { backward<T>(kernel); });
}

}  // namespace shardgrad::kernels::cpu
