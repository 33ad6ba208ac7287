#pragma once

#ifndef __CUDACC__
#include "simulated.h"
#endif

// Sums and LayerNorm in CUDA. Grids and blocks have one dimension, x.

inline constexpr int max_block_size = 1024;
inline constexpr unsigned all_lanes = 0xFFFFFFFFU;

/// An array in global memory. It is a pointer that knows its size, so that the simulator can check
/// every index.
template <class T>
class Span {
 public:
  Span(T* data, int size) : data_(data), size_(size) {}

  __device__ int size() const { return size_; }
  __device__ T& operator[](long long index) const {
#ifndef __CUDACC__
    check_index(index, size_);
#endif
    return data_[index];
  }

 private:
  T* data_;
  int size_;
};

// In each of these three, every thread passes one value and every thread gets the sum. A kernel may
// call them several times in a row, with no barrier of its own in between.

/// Sums over the block, by a tree in shared memory. The block has any size from 1 to 1024.
__device__ float tree_sum(float value);

/// Sums over the calling warp, all of whose 32 lanes call it. Other warps may not call it at all.
__device__ float warp_sum(float value);

/// Sums over the block, with at most three barriers. The block's size is a multiple of 32.
__device__ float block_sum(float value);

// These two kernels run in blocks whose size is a multiple of 32. Outputs start as NaN.

/// Each block writes `parts[blockIdx.x]`, so that the parts add up to the sum of `x`. The grid may
/// have far more or far fewer threads than `x` has elements, and `x` may be empty.
__global__ void partial_sums(Span<const float> x, Span<float> parts);

/// y = (x - mean) / sqrt(variance + eps) * weight + bias, with the mean and variance of each row.
/// A row has `weight.size()` elements, by which the variance divides too. `x` and `y` hold the rows
/// one after another, and there is one block for each row.
__global__ void normalize_rows(Span<const float> x, Span<const float> weight,
                               Span<const float> bias, float eps, Span<float> y);
