#include <bit>

#include "shardgrad/kernels/cuda/threads.cuh"

// LayerNorm and RMSNorm. Read `normalise`, the forward kernel, first. One block takes one row at a
// time: its threads divide the columns, and `block_sum` gives each of them the row's mean and then
// its variance. Backward is `normalise_backward`, followed by `add_up_parts`.
//
// A pack is the neighbouring elements that a thread loads at once. Each thread keeps its first pack
// in registers, which with wide packs covers a row of up to 4,096 elements. The rest of a longer
// row is read again, from cache, in every pass.
namespace shardgrad::kernels::cuda {
namespace {

/// Calls `body(column, pack)` on each of this thread's packs of a row of `n` elements. The first
/// pack is `held`, which is already in registers; `load_at(column)` reads the others.
template <int Width, class Held, class Load, class Body>
__device__ __forceinline__ void for_each_pack(std::int64_t n, Held& held, Load load_at, Body body) {
  std::int64_t column = threadIdx.x * Width;
  if (column < n) body(column, held);
#pragma unroll 1
  while ((column += blockDim.x * Width) < n) {
    Held further = load_at(column);
    body(column, further);
  }
}

template <class T, int Width>
__device__ __forceinline__ Pack<T, Width> load_or(Elements optional, std::int64_t index, T absent) {
  if (optional) return load<T, Width>(optional, index);
  Pack<T, Width> pack;
  unrolled<Width>([&](int k) { pack[k] = absent; });
  return pack;
}

struct Forward {
  Elements x;
  Elements weight;
  Elements bias;
  Elements out;
  std::int64_t rows;
  std::int64_t n;
  bool centred;
};

// The second launch bound is the least number of blocks that must fit on a multiprocessor, and 0
// lets the compiler choose. On sm_80 it chooses two, which leaves too few registers for doubles.
template <class T, int Width>
__global__ void __launch_bounds__(row_block_size, std::is_same_v<T, double> ? 1 : 0)
    normalise(const Forward job, T eps, T* stats) {
  using Values = Pack<T, Width>;
  const std::int64_t n = job.n;
  for (std::int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
    const auto load_at = [&](std::int64_t column) {
      return load<T, Width>(job.x, row * n + column);
    };
    Values held{};
    if (threadIdx.x * Width < n) held = load_at(threadIdx.x * Width);

    // The mean comes first and the variance in a second pass. The one-pass formula E[x²] - E[x]²
    // would lose its digits to cancellation when the mean is large.
    T mean = 0;
    if (job.centred) {
      for_each_pack<Width>(n, held, load_at, [&](std::int64_t, const Values& x) {
        unrolled<Width>([&](int k) { mean += x[k]; });
      });
      mean = block_sum(mean) / n;
    }
    T squares = 0;
    for_each_pack<Width>(n, held, load_at, [&](std::int64_t, const Values& x) {
      unrolled<Width>([&](int k) { squares += (x[k] - mean) * (x[k] - mean); });
    });
    const T scale = 1 / std::sqrt(block_sum(squares) / n + eps);

    for_each_pack<Width>(n, held, load_at, [&](std::int64_t column, Values x) {
      const Values weight = load_or<T, Width>(job.weight, column, 1);
      const Values bias = load_or<T, Width>(job.bias, column, 0);
      unrolled<Width>([&](int k) { x[k] = (x[k] - mean) * scale * weight[k] + bias[k]; });
      store(job.out, row * n + column, x);
    });
    if (threadIdx.x == 0) {
      stats[2 * row] = mean;
      stats[2 * row + 1] = scale;
    }
  }
}

struct Backward {
  Elements grad;
  Elements x;
  Elements weight;
  Elements x_grad;  // optional
  bool accumulate;
  std::int64_t rows;
  std::int64_t n;
  bool centred;
};

/// The output's gradient and the normalised input, (x - mean) * scale, for one pack of columns.
template <class T, int Width>
struct Terms {
  Pack<T, Width> grad;
  Pack<T, Width> normalised;
};

/// With g = grad * weight, a row of the input's gradient is
///     scale * (g - mean(g) - normalised * mean(g * normalised)).
/// The two means are `through_mean` and `through_scale`.
///
/// The gradients of the weight and the bias are sums over all rows. Each block sums its own rows
/// into one row of `weight_parts` and of `bias_parts`, so no atomics are needed.
template <class T, int Width>
__global__ void __launch_bounds__(row_block_size)
    normalise_backward(const Backward job, const T* stats, T* weight_parts, T* bias_parts) {
  using Values = Pack<T, Width>;
  using Both = Terms<T, Width>;
  const std::int64_t n = job.n;
  const std::int64_t own_column = threadIdx.x * Width;
  const auto own_row = [&](T* parts) {
    return Elements{reinterpret_cast<std::byte*>(parts + blockIdx.x * n), dtype_of<T>};
  };
  const Elements weight_part = own_row(weight_parts);
  const Elements bias_part = own_row(bias_parts);
  Values own_weight_grad{};
  Values own_bias_grad{};

  for (std::int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
    const T mean = stats[2 * row];
    const T scale = stats[2 * row + 1];
    const auto load_at = [&](std::int64_t column) {
      const auto grad = fetch<T, Width>(job.grad, row * n + column);
      Values x = load<T, Width>(job.x, row * n + column);
      unrolled<Width>([&](int k) { x[k] = (x[k] - mean) * scale; });
      return Both{unpack(grad, job.grad.dtype), x};
    };
    // Start loading the gradient that is added to, so that it arrives while the sums are taken.
    Fetched<T, Width> so_far{};
    if (job.accumulate && own_column < n)
      so_far = fetch<T, Width>(job.x_grad, row * n + own_column);
    Both held{};
    if (own_column < n) held = load_at(own_column);

    T through_mean = 0;
    T through_scale = 0;
    for_each_pack<Width>(n, held, load_at, [&](std::int64_t column, const Both& terms) {
      const Values weight = load_or<T, Width>(job.weight, column, 1);
      const auto add_to = [&](Values& weight_grad, Values& bias_grad) {
        unrolled<Width>([&](int k) {
          weight_grad[k] += terms.grad[k] * terms.normalised[k];
          bias_grad[k] += terms.grad[k];
          through_mean += terms.grad[k] * weight[k];
          through_scale += terms.grad[k] * weight[k] * terms.normalised[k];
        });
      };
      if (column == own_column) return add_to(own_weight_grad, own_bias_grad);
      const bool first_row = row == blockIdx.x;
      Values weight_grad = first_row ? Values{} : load<T, Width>(weight_part, column);
      Values bias_grad = first_row ? Values{} : load<T, Width>(bias_part, column);
      add_to(weight_grad, bias_grad);
      store(weight_part, column, weight_grad);
      store(bias_part, column, bias_grad);
    });
    if (!job.x_grad) continue;

    through_mean = job.centred ? block_sum(through_mean) / n : 0;
    through_scale = block_sum(through_scale) / n;
    for_each_pack<Width>(n, held, load_at, [&](std::int64_t column, const Both& terms) {
      if (job.accumulate && column != own_column)
        so_far = fetch<T, Width>(job.x_grad, row * n + column);
      Values sum = unpack(so_far, job.x_grad.dtype);
      const Values weight = load_or<T, Width>(job.weight, column, 1);
      unrolled<Width>([&](int k) {
        sum[k] += scale *
                  (terms.grad[k] * weight[k] - through_mean - terms.normalised[k] * through_scale);
      });
      store(job.x_grad, row * n + column, sum);
    });
  }
  if (own_column >= n) return;
  store(weight_part, own_column, own_weight_grad);
  store(bias_part, own_column, own_bias_grad);
}

/// The blocks' partial sums for the weight or the bias, and the gradient that gets their total.
struct Totals {
  Elements parts;
  Elements out;  // optional
  bool accumulate;
};

constexpr int strip_columns = 8;  // 32 bytes, the least that memory delivers

/// Adds up the [rows, n] parts of the weight's gradient and of the bias's in one launch. A block
/// takes a strip of columns of one of them.
template <class T>
__global__ void __launch_bounds__(row_block_size)
    add_up_parts(const Totals weight, const Totals bias, std::int64_t rows, std::int64_t n) {
  __shared__ T sums[row_block_size];
  const Totals own = blockIdx.x % 2 == 0 ? weight : bias;
  if (!own.out) return;
  const std::int64_t column =
      std::int64_t{blockIdx.x / 2} * strip_columns + threadIdx.x % strip_columns;
  T sum = 0;
  for (std::int64_t row = threadIdx.x / strip_columns; column < n && row < rows;
       row += blockDim.x / strip_columns)
    sum += own.parts.as<T>()[row * n + column];
  // In each round, the upper half of the remaining threads hands its sums to the lower half. No
  // thread writes its slot twice, so a round needs one barrier, between the writes and the reads.
  for (unsigned half = blockDim.x / 2; half >= strip_columns; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += sums[threadIdx.x + half];
  }
  if (threadIdx.x < strip_columns && column < n)
    write(own.out, column, own.accumulate ? read<T>(own.out, column) + sum : sum);
}

}  // namespace

void run(Gpu& gpu, const Norm& kernel) {
  if (kernel.x.numel() == 0) return;
  const Forward job{elements_of(kernel.x),   elements_of(kernel.weight), elements_of(kernel.bias),
                    elements_of(kernel.out), kernel.x.size(0),           kernel.x.size(1),
                    kernel.centred};
  const bool is_wide = job.n % wide == 0 && allow_wide(job.x, job.weight, job.bias, job.out);
  with_real_packs(kernel.stats.dtype(), is_wide, [&]<class T, int Width>() {
    const Grid grid{blocks_for(gpu, job.rows), threads_for(job.n / Width, row_block_size)};
    enqueue(gpu, normalise<T, Width>, grid, job, static_cast<T>(kernel.eps),
            kernel.stats.data<T>());
  });
}

void run(Gpu& gpu, const NormBackward& kernel) {
  const Backward job{elements_of(kernel.grad),   elements_of(kernel.x),
                     elements_of(kernel.weight), elements_of(kernel.x_grad.array),
                     kernel.x_grad.accumulate,   kernel.x.size(0),
                     kernel.x.size(1),           kernel.centred};
  if (job.n == 0) return;
  const bool is_wide = job.n % wide == 0 && allow_wide(job.grad, job.x, job.weight, job.x_grad);
  with_real_packs(kernel.stats.dtype(), is_wide, [&]<class T, int Width>() {
    // Every block costs a row of partial sums, so launch only as many blocks as fill the card.
    constexpr int threads_per_multiprocessor = 1024;  // as many as its registers can serve
    const unsigned threads = threads_for(job.n / Width, row_block_size);
    const std::int64_t blocks = std::min<std::int64_t>(
        job.rows, threads_per_multiprocessor / threads * gpu.properties().multiprocessors);
    const Array weight_parts({1, blocks, job.n}, dtype_of<T>, kernel.x.device());
    const Array bias_parts({1, blocks, job.n}, dtype_of<T>, kernel.x.device());
    if (blocks > 0) {
      enqueue(gpu, normalise_backward<T, Width>, {static_cast<unsigned>(blocks), threads}, job,
              kernel.stats.data<T>(), weight_parts.data<T>(), bias_parts.data<T>());
    }
    const auto totals = [](const Array& parts, const Sink& sink) {
      return Totals{elements_of(parts), elements_of(sink.array), sink.accumulate};
    };
    const Totals weight = totals(weight_parts, kernel.weight_grad);
    const Totals bias = totals(bias_parts, kernel.bias_grad);
    if (!weight.out && !bias.out) return;
    // One tensor may be both the weight and the bias. Then two launches write its gradient in turn,
    // since the blocks of one launch would race.
    const bool is_one = weight.out.data == bias.out.data;
    const Grid grid{static_cast<unsigned>(2 * ceil_div(job.n, strip_columns)),
                    std::bit_ceil(threads_for(blocks * strip_columns, row_block_size))};
    enqueue(gpu, add_up_parts<T>, grid, weight, is_one ? Totals{} : bias, blocks, job.n);
    if (is_one) enqueue(gpu, add_up_parts<T>, grid, Totals{}, bias, blocks, job.n);
  });
}

}  // namespace shardgrad::kernels::cuda
