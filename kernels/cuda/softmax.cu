#include <limits>

#include "shardgrad/kernels/cuda/threads.cuh"

// Softmax and cross-entropy; one block takes a row. The maximum and the logarithm of the sum are
// kept apart, because adding them would round the second away when logits are large.
namespace shardgrad::kernels::cuda {
namespace {

/// The input of a kernel. Rows of any length have wide packs, if all arrays start aligned.
struct Rows {
  Elements elements;
  std::int64_t count;
  std::int64_t n;
  std::int64_t pitch;
  bool is_wide;

  template <class... Others>
  explicit Rows(const Array& matrix, const Others&... others)
      : elements(elements_of(matrix)),
        count(matrix.size(0)),
        n(matrix.size(1)),
        pitch(count > 1 ? matrix.stride(0) : n),
        is_wide(allow_wide(elements, elements_of(others)...)) {}

  Grid grid(const Gpu& gpu) const {
    return {blocks_for(gpu, count), threads_for(ceil_div(n, 2 * wide), row_block_size)};
  }

  template <class T, class Body>
  __device__ __forceinline__ void for_each_pack(std::int64_t row, Body body) const {
    sweep<T>(elements, row * pitch, row * pitch + n, is_wide, body);
  }
};

template <class T>
struct Exponentials {
  T peak;
  T sum;  // of exp(x - peak)
};

/// In one pass over memory: a thread rescales its sum whenever its peak rises.
template <class T>
__device__ __forceinline__ Exponentials<T> exponentials_of(const Rows& x, std::int64_t row) {
  T peak = std::numeric_limits<T>::lowest();  // finite, so that -infinity adds 0 and not NaN
  T sum = 0;
  x.for_each_pack<T>(row, [&]<int Width>(std::int64_t, Pack<T, Width> values) {
    const T before = peak;
    unrolled<Width>([&](int k) { peak = Larger{}(peak, values[k]); });
    sum *= fast_exp(before - peak);
    unrolled<Width>([&](int k) { sum += fast_exp(values[k] - peak); });
  });
  const T highest = block_reduce(peak, Larger{});
  return {highest, block_sum(sum * fast_exp(peak - highest))};
}

template <class T>
__global__ void __launch_bounds__(row_block_size)
    softmax(const Rows x, const Elements out, bool log) {
  for (std::int64_t row = blockIdx.x; row < x.count; row += gridDim.x) {
    const Exponentials<T> all = exponentials_of<T>(x, row);
    const T log_sum = std::log(all.sum);
    const T scale = 1 / all.sum;
    x.for_each_pack<T>(row, [&]<int Width>(std::int64_t index, Pack<T, Width> values) {
      unrolled<Width>([&](int k) {
        const T shifted = values[k] - all.peak;
        values[k] = log ? shifted - log_sum : math::exp(shifted) * scale;
      });
      store(out, index, values);
    });
  }
}

template <class T>
__global__ void __launch_bounds__(row_block_size)
    softmax_backward(const Rows grads, const Elements out, const Elements x_grad, bool log) {
  for (std::int64_t row = blockIdx.x; row < grads.count; row += gridDim.x) {
    T total = 0;
    grads.for_each_pack<T>(row, [&]<int Width>(std::int64_t index, Pack<T, Width> grad) {
      if (log) return unrolled<Width>([&](int k) { total += grad[k]; });
      const Pack<T, Width> y = load<T, Width>(out, index);
      unrolled<Width>([&](int k) { total += grad[k] * y[k]; });
    });
    total = block_sum(total);
    grads.for_each_pack<T>(row, [&]<int Width>(std::int64_t index, Pack<T, Width> grad) {
      const Pack<T, Width> y = load<T, Width>(out, index);
      unrolled<Width>([&](int k) {
        grad[k] = log ? grad[k] - math::exp(y[k]) * total : y[k] * (grad[k] - total);
      });
      store(x_grad, index, grad);
    });
  }
}

template <class T>
struct Labels {
  const std::int64_t* targets;
  T* stats;
  std::int64_t ignored;
  T smoothing;

  explicit Labels(const CrossEntropyProblem& problem)
      : targets(problem.targets.data<std::int64_t>()),
        stats(problem.stats.data<T>()),
        ignored(problem.ignore_index),
        smoothing(static_cast<T>(problem.label_smoothing)) {}

  __device__ __forceinline__ bool counts(std::int64_t target, std::int64_t classes) const {
    return target != ignored && target >= 0 && target < classes;
  }
};

template <class T>
__global__ void __launch_bounds__(row_block_size)
    cross_entropy(const Rows logits, const Labels<T> labels, const IndexCheck check, T* losses) {
  for (std::int64_t row = blockIdx.x; row < logits.count; row += gridDim.x) {
    const std::int64_t target = labels.targets[row];
    if (!labels.counts(target, logits.n)) {
      if (threadIdx.x != 0) continue;
      losses[row] = 0;
      if (target != labels.ignored) check.passes(target);
      continue;
    }
    const Exponentials<T> all = exponentials_of<T>(logits, row);
    T gaps = 0;
    if (labels.smoothing > 0) {
      logits.for_each_pack<T>(row, [&]<int Width>(std::int64_t, Pack<T, Width> x) {
        unrolled<Width>([&](int k) { gaps += all.peak - x[k]; });
      });
      gaps = block_sum(gaps);
    }
    if (threadIdx.x != 0) continue;
    const T log_sum = std::log(all.sum);
    const T chosen = read<T>(logits.elements, row * logits.pitch + target);
    losses[row] =
        log_sum + (1 - labels.smoothing) * (all.peak - chosen) + labels.smoothing * gaps / logits.n;
    labels.stats[2 * row] = all.peak;
    labels.stats[2 * row + 1] = log_sum;
  }
}

template <class T>
__global__ void __launch_bounds__(row_block_size)
    cross_entropy_backward(const Rows logits, const Labels<T> labels, const T* grads,
                           const Elements out, std::int64_t all_classes) {
  for (std::int64_t row = blockIdx.x; row < logits.count; row += gridDim.x) {
    const std::int64_t target = labels.targets[row];
    if (all_classes == 0 && !labels.counts(target, logits.n)) {
      logits.for_each_pack<T>(row, [&]<int Width>(std::int64_t index, Pack<T, Width>) {
        store(out, index, Pack<T, Width>{});
      });
      continue;
    }
    const T grad = grads[row];
    const T peak = labels.stats[2 * row];
    const T scale = grad * std::exp(-labels.stats[2 * row + 1]);
    const T even_share = grad * labels.smoothing / (all_classes > 0 ? all_classes : logits.n);
    const T target_share = grad * (1 - labels.smoothing);
    const std::int64_t chosen = row * logits.pitch + target;
    logits.for_each_pack<T>(row, [&]<int Width>(std::int64_t index, Pack<T, Width> x) {
      const int hit = chosen >= index && chosen < index + Width ? chosen - index : -1;
      unrolled<Width>([&](int k) {
        x[k] = scale * fast_exp(x[k] - peak) - even_share - (k == hit ? target_share : 0);
      });
      store(out, index, x);
    });
  }
}

}  // namespace

void run(Gpu& gpu, const Softmax& kernel) {
  if (kernel.x.numel() == 0) return;
  const Rows x(kernel.x, kernel.out);
  with_real(kernel.x.dtype(), [&]<class T>() {
    enqueue(gpu, softmax<T>, x.grid(gpu), x, elements_of(kernel.out), kernel.log);
  });
}

void run(Gpu& gpu, const SoftmaxBackward& kernel) {
  if (kernel.out.numel() == 0) return;
  const Rows grads(kernel.grad, kernel.out, kernel.x_grad);
  with_real(kernel.out.dtype(), [&]<class T>() {
    enqueue(gpu, softmax_backward<T>, grads.grid(gpu), grads, elements_of(kernel.out),
            elements_of(kernel.x_grad), kernel.log);
  });
}

void run(Gpu& gpu, const CrossEntropy& kernel) {
  const Rows logits(kernel.problem.logits);
  if (logits.count == 0) return;
  const IndexCheck check{gpu.index_fault(), "cross_entropy", logits.n, true};
  with_real(logits.elements.dtype, [&]<class T>() {
    enqueue(gpu, cross_entropy<T>, logits.grid(gpu), logits, Labels<T>(kernel.problem), check,
            kernel.losses.data<T>());
  });
}

void run(Gpu& gpu, const CrossEntropyBackward& kernel) {
  if (kernel.logits_grad.numel() == 0) return;
  const Rows logits(kernel.problem.logits, kernel.logits_grad);
  with_real(logits.elements.dtype, [&]<class T>() {
    enqueue(gpu, cross_entropy_backward<T>, logits.grid(gpu), logits, Labels<T>(kernel.problem),
            kernel.grad.data<T>(), elements_of(kernel.logits_grad), kernel.all_classes);
  });
}

}  // namespace shardgrad::kernels::cuda
