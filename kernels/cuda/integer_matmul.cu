#include <algorithm>

#include "shardgrad/kernels/cuda/launch.cuh"
#include "shardgrad/kernels/cuda/matmul.h"

namespace shardgrad::kernels::cuda {
namespace {

struct Matrices {
  const std::int64_t* data;
  std::int64_t batch_stride;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

struct Extent {
  std::int64_t elements;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
};

Matrices matrices(const Array& x) {
  return {x.data<std::int64_t>(), x.dim() == 3 ? x.stride(0) : 0, x.stride(-2), x.stride(-1)};
}

/// A thread for each element: no model trains on integers, so this is kept plain.
__global__ void multiply_integers(Matrices a, Matrices b, std::int64_t* out, Extent extent,
                                  bool accumulate) {
  const std::int64_t threads = std::int64_t{gridDim.x} * blockDim.x;
  for (std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < extent.elements;
       i += threads) {
    const std::int64_t batch = i / extent.columns / extent.rows;
    const std::int64_t* row =
        a.data + batch * a.batch_stride + i / extent.columns % extent.rows * a.row_stride;
    const std::int64_t* column =
        b.data + batch * b.batch_stride + i % extent.columns * b.column_stride;
    std::uint64_t sum = accumulate ? out[i] : 0;  // unsigned, so that it may wrap
    for (std::int64_t k = 0; k < extent.depth; ++k) {
      sum += static_cast<std::uint64_t>(row[k * a.column_stride]) *
             static_cast<std::uint64_t>(column[k * b.row_stride]);
    }
    out[i] = static_cast<std::int64_t>(sum);
  }
}

}  // namespace

void integer_matmul(Gpu& gpu, const Array& a, const Array& b, const Sink& out) {
  constexpr unsigned threads = 256;
  const Extent extent{out.array.numel(), a.size(-2), b.size(-1), a.size(-1)};
  const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(
      detail::ceil_div(extent.elements, threads), 8 * gpu.properties().multiprocessors));
  enqueue(gpu, multiply_integers, {blocks, threads}, matrices(a), matrices(b),
          out.array.data<std::int64_t>(), extent, out.accumulate);
}

}  // namespace shardgrad::kernels::cuda
