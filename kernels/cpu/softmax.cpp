#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

// Softmax and cross-entropy. The maximum and the logarithm of the sum are kept apart, because
// adding them would round the second away when logits are large.
namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t exp_cost = 4;

template <class T>
T log_of_sum(const T* x, std::int64_t n, T peak) {
  return std::log(simd_sum<T>(n, [=](std::int64_t i) { return math::exp(x[i] - peak); }));
}

template <class T>
void softmax_rows(const Softmax& kernel, std::int64_t begin, std::int64_t end) {
  const std::int64_t n = kernel.x.size(1);
  Rows<T> inputs(kernel.x, n);
  Rows<T> outputs(kernel.out, n);
  for (std::int64_t row = begin; row < end; ++row) {
    const T* x = inputs.read(row);
    T* y = outputs.draft(row);
    const T peak = simd_max(n, x);
    if (kernel.log) {
      const T log_sum = log_of_sum(x, n, peak);
      simd_for<T>(n, [=](std::int64_t i) { y[i] = x[i] - peak - log_sum; });
    } else {
      simd_for<T>(n, [=](std::int64_t i) { y[i] = math::exp(x[i] - peak); });
      const T scale = 1 / simd_sum<T>(n, [=](std::int64_t i) { return y[i]; });
      simd_for<T>(n, [=](std::int64_t i) { y[i] *= scale; });
    }
    outputs.commit(row);
  }
}

template <class T>
void softmax_backward_rows(const SoftmaxBackward& kernel, std::int64_t begin, std::int64_t end) {
  const std::int64_t n = kernel.out.size(1);
  Rows<T> grads(kernel.grad, n);
  Rows<T> results(kernel.out, n);
  Rows<T> outputs(kernel.x_grad, n);
  for (std::int64_t row = begin; row < end; ++row) {
    const T* grad = grads.read(row);
    const T* y = results.read(row);
    T* out = outputs.draft(row);
    if (kernel.log) {
      const T total = simd_sum<T>(n, [=](std::int64_t i) { return grad[i]; });
      simd_for<T>(n, [=](std::int64_t i) { out[i] = grad[i] - math::exp(y[i]) * total; });
    } else {
      const T expected = simd_sum<T>(n, [=](std::int64_t i) { return grad[i] * y[i]; });
      simd_for<T>(n, [=](std::int64_t i) { out[i] = y[i] * (grad[i] - expected); });
    }
    outputs.commit(row);
  }
}

template <class T>
void cross_entropy_rows(const CrossEntropy& kernel, std::int64_t begin, std::int64_t end) {
  const CrossEntropyProblem& problem = kernel.problem;
  const std::int64_t n = problem.logits.size(1);
  const auto smoothing = static_cast<T>(problem.label_smoothing);
  const auto* targets = problem.targets.data<std::int64_t>();
  T* stats = problem.stats.data<T>();
  T* losses = kernel.losses.data<T>();
  Rows<T> logits(problem.logits, n);
  for (std::int64_t row = begin; row < end; ++row) {
    const std::int64_t target = targets[row];
    losses[row] = 0;
    if (target == problem.ignore_index) continue;
    detail::check(target >= 0 && target < n,
                  "cross_entropy: target {} is out of range for {} classes", target, n);
    const T* x = logits.read(row);
    const T peak = simd_max(n, x);
    const T log_sum = log_of_sum(x, n, peak);
    losses[row] = log_sum + (1 - smoothing) * (peak - x[target]);
    if (smoothing > 0) {
      losses[row] += smoothing * simd_sum<T>(n, [=](std::int64_t i) { return peak - x[i]; }) / n;
    }
    stats[2 * row] = peak;
    stats[2 * row + 1] = log_sum;
  }
}

template <class T>
void cross_entropy_backward_rows(const CrossEntropyBackward& kernel, std::int64_t begin,
                                 std::int64_t end) {
  const CrossEntropyProblem& problem = kernel.problem;
  const std::int64_t n = problem.logits.size(1);
  const auto smoothing = static_cast<T>(problem.label_smoothing);
  const auto* targets = problem.targets.data<std::int64_t>();
  const T* stats = problem.stats.data<T>();
  Rows<T> logits(problem.logits, n);
  Rows<T> outputs(kernel.logits_grad, n);
  for (std::int64_t row = begin; row < end; ++row) {
    T* out = outputs.draft(row);
    if (targets[row] == problem.ignore_index) {
      std::fill_n(out, n, 0);
    } else {
      const T* x = logits.read(row);
      const T grad = kernel.grad.data<T>()[row];
      const T peak = stats[2 * row];
      const T scale = grad * std::exp(-stats[2 * row + 1]);
      const T even_share = grad * smoothing / std::max(n, kernel.all_classes);
      simd_for<T>(n, [=](std::int64_t i) { out[i] = scale * math::exp(x[i] - peak) - even_share; });
      if (targets[row] >= 0 && targets[row] < n) out[targets[row]] -= grad * (1 - smoothing);
    }
    outputs.commit(row);
  }
}

template <class Kernel>
using RowRange = void (*)(const Kernel&, std::int64_t begin, std::int64_t end);

template <class Kernel>
void over_rows(const Kernel& kernel, const Array& matrix, RowRange<Kernel> in_float,
               RowRange<Kernel> in_double) {
  const RowRange<Kernel> rows = matrix.dtype() == float64 ? in_double : in_float;
  parallel_for(matrix.size(0), exp_cost * matrix.size(1),
               [&](std::int64_t begin, std::int64_t end) { rows(kernel, begin, end); });
}

}  // namespace

void run(const Softmax& kernel) {
  over_rows(kernel, kernel.x, softmax_rows<float>, softmax_rows<double>);
}

void run(const SoftmaxBackward& kernel) {
  over_rows(kernel, kernel.out, softmax_backward_rows<float>, softmax_backward_rows<double>);
}

void run(const CrossEntropy& kernel) {
  over_rows(kernel, kernel.problem.logits, cross_entropy_rows<float>, cross_entropy_rows<double>);
}

void run(const CrossEntropyBackward& kernel) {
  over_rows(kernel, kernel.problem.logits, cross_entropy_backward_rows<float>,
            cross_entropy_backward_rows<double>);
}

}  // namespace shardgrad::kernels::cpu
