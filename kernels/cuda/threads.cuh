#pragma once

#include <algorithm>

#include "shardgrad/kernels/cuda/elements.cuh"

// How work is spread over threads, and how their results meet. Blocks are whole warps, and no
// result depends on the order in which threads run.
namespace shardgrad::kernels::cuda {

inline constexpr int warp_size = 32;
inline constexpr int block_size = 256;
inline constexpr int row_block_size = 512;  // for kernels that give a block a row

/// Whole warps, for one item each if `most` threads are enough.
inline unsigned threads_for(std::int64_t items, int most = block_size) {
  return std::clamp<std::int64_t>(detail::round_up(items, warp_size), warp_size, most);
}

/// For blocks that loop over tasks. Many more than fit at once, so that the card drains evenly.
inline unsigned blocks_for(const Gpu& gpu, std::int64_t tasks) {
  return std::min<std::int64_t>(tasks, 256 * gpu.properties().multiprocessors);
}

/// The grid for `for_each_item`.
inline Grid grid_for(const Gpu& gpu, std::int64_t items) {
  return {blocks_for(gpu, ceil_div(items, block_size)), threads_for(items)};
}

/// Calls `body(item)` once in the grid for each of [0, items).
template <class Body>
__device__ __forceinline__ void for_each_item(std::int64_t items, Body body) {
  const std::int64_t step = std::int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (auto item = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < items; item += step)
    body(item);
}

/// Calls `body(index, pack)` once in the block for the elements [begin, end) of `from`. With
/// `is_wide` the packs are wide, but for the few elements on either side of the aligned stretch.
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

/// Each of `Lanes` neighbouring lanes gets the combination of their values. A whole warp calls it.
template <int Lanes = warp_size, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
  return value;
}

/// The same for a whole block.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  __shared__ T by_warp[row_block_size / warp_size];
  value = warp_reduce(value, combine);
  if (blockDim.x == warp_size) return value;
  if (threadIdx.x % warp_size == 0) by_warp[threadIdx.x / warp_size] = value;
  __syncthreads();
  value = by_warp[0];
#pragma unroll 1
  for (unsigned warp = 1; warp < blockDim.x / warp_size; ++warp)
    value = combine(value, by_warp[warp]);
  __syncthreads();  // the next call writes again
  return value;
}

template <class T>
__device__ __forceinline__ T block_sum(T value) {
  return block_reduce(value, functor::Add{});
}

/// Passes over NaN, and is one instruction.
struct Larger {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return std::fmax(a, b);
  }
};

/// For softmax, where x <= 0: the error grows with -x, but the result shrinks much faster.
__device__ __forceinline__ float fast_exp(float x) { return __expf(x); }
__device__ __forceinline__ double fast_exp(double x) { return std::exp(x); }

/// Checks indices on the card, where nothing can throw.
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
