#pragma once

#include <algorithm>

#include "shardgrad/kernels/cuda/elements.cuh"

// What the CUDA kernels share: first the choice of a grid and the loops that spread work over its
// threads, then the reductions that combine the threads' values. For a sum across threads, read
// `warp_reduce` and then `block_reduce`.
//
// A warp is 32 threads that can exchange registers; each is called a lane. Every block here
// consists of whole warps, and no result depends on the order in which threads run.
namespace shardgrad::kernels::cuda {

inline constexpr int warp_size = 32;
inline constexpr int block_size = 256;
inline constexpr int row_block_size = 512;  // for kernels that give a block a row

/// The threads of a block: one for each item, rounded up to whole warps, but at most `most`.
inline unsigned threads_for(std::int64_t items, int most = block_size) {
  return std::clamp<std::int64_t>(detail::round_up(items, warp_size), warp_size, most);
}

/// The number of blocks for a kernel whose blocks loop over tasks. It allows many more than the
/// card runs at once, so that all multiprocessors stay busy until nearly the end.
inline unsigned blocks_for(const Gpu& gpu, std::int64_t tasks) {
  return std::min<std::int64_t>(tasks, 256 * gpu.properties().multiprocessors);
}

/// The grid for `for_each_item`.
inline Grid grid_for(const Gpu& gpu, std::int64_t items) {
  return {blocks_for(gpu, ceil_div(items, block_size)), threads_for(items)};
}

/// Calls `body(item)` for each item in [0, items), on exactly one thread of the grid. Neighbouring
/// threads take neighbouring items, so that their memory accesses merge.
template <class Body>
__device__ __forceinline__ void for_each_item(std::int64_t items, Body body) {
  const std::int64_t step = std::int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (auto item = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < items; item += step)
    body(item);
}

/// Divides the elements [begin, end) of `from` among the block's threads in packs, and on each
/// calls `body(index, pack)`. With `is_wide` a pack has `wide` elements, except that the few
/// elements before and after the aligned stretch come one at a time.
template <class T, class Body>
__device__ __forceinline__ void sweep(Elements from, std::int64_t begin, std::int64_t end,
                                      bool is_wide, Body body) {
  std::int64_t head = end - begin;
  std::int64_t middle = 0;
  if constexpr (std::is_same_v<T, float>) {
    if (is_wide && head >= wide) {
      head = -begin & (wide - 1);
      middle = (end - begin - head) & -wide;
      const std::int64_t stop = begin + head + middle;
      const int step = blockDim.x * wide;
      std::int64_t index = begin + head + threadIdx.x * wide;
      WideBits next{};
      if (index < stop) next = fetch<T, wide>(from, index);
#pragma unroll 1
      for (; index < stop; index += step) {
        const Pack<T, wide> pack = unpack(next, from.dtype);
        if (index + step < stop) next = fetch<T, wide>(from, index + step);
        body(index, pack);
      }
    }
  }
#pragma unroll 1
  for (std::int64_t i = threadIdx.x; i < end - begin - middle; i += blockDim.x) {
    const std::int64_t index = begin + i + (i < head ? 0 : middle);
    body(index, load<T, 1>(from, index));
  }
}

/// Combines the values of each group of `Lanes` neighbouring lanes, and returns the result to all
/// of them. In each round a lane combines its value with that of the lane `distance` away, so 32
/// lanes need five rounds and no shared memory. Every lane of the warp must call it.
template <int Lanes = warp_size, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
  return value;
}

/// Combines the values of all threads of a block, and returns the result to each. Every warp
/// reduces its own values and leaves the result in shared memory; then every thread combines those
/// results in the same order. Every thread of the block must call it.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  __shared__ T by_warp[row_block_size / warp_size];
  value = warp_reduce(value, combine);
  if (blockDim.x == warp_size) return value;
  if (threadIdx.x % warp_size == 0) by_warp[threadIdx.x / warp_size] = value;
  __syncthreads();  // every warp must have written before any thread reads
  value = by_warp[0];
#pragma unroll 1
  for (unsigned warp = 1; warp < blockDim.x / warp_size; ++warp)
    value = combine(value, by_warp[warp]);
  __syncthreads();  // every thread must have read before the next call writes
  return value;
}

template <class T>
__device__ __forceinline__ T block_sum(T value) {
  return block_reduce(value, functor::Add{});
}

/// The larger of two values. Unlike `functor::Maximum` it ignores NaN, and is one instruction.
struct Larger {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return std::fmax(a, b);
  }
};

/// The hardware's approximate exp, for softmax, where x <= 0. Its relative error grows with -x, but
/// the result shrinks much faster, so the absolute error stays small.
__device__ __forceinline__ float fast_exp(float x) { return __expf(x); }
__device__ __forceinline__ double fast_exp(double x) { return std::exp(x); }

/// Checks indices on the card, where nothing can throw. The first bad index is recorded in `fault`,
/// and the host throws at the next synchronisation.
struct IndexCheck {
  detail::IndexFault* fault;
  const char* op;
  std::int64_t limit;
  bool is_class = false;

  __device__ __forceinline__ bool passes(std::int64_t index) const {
    if (index >= 0 && index < limit) return true;
    if (atomicCAS(&fault->raised, 0, 1) == 0) {
      fault->is_class = is_class;
      fault->op = op;
      fault->value = index;
      fault->limit = limit;
    }
    return false;
  }
};

}  // namespace shardgrad::kernels::cuda
