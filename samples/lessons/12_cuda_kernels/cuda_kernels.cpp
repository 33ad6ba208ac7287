// The handout is docs/course/12_cuda_kernels.md, and cuda_kernels.h says what each function must
// do.

#include "cuda_kernels.h"

__device__ float tree_sum(float value) {
  // BEGIN SOLUTION
  __shared__ float slots[max_block_size];
  const unsigned own = threadIdx.x;
  slots[own] = value;
  for (unsigned active = blockDim.x; active > 1;) {
    __syncthreads();
    // Rounding up leaves the middle one of an odd number for the next round.
    const unsigned kept = (active + 1) / 2;
    if (own + kept < active) slots[own] += slots[own + kept];
    active = kept;
  }
  __syncthreads();
  const float sum = slots[0];
  __syncthreads();  // the next call overwrites slot 0
  return sum;
  // END SOLUTION
}

__device__ float warp_sum(float value) {
  // BEGIN SOLUTION
  for (int distance = warpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(all_lanes, value, distance);
  return value;
  // END SOLUTION
}

__device__ float block_sum(float value) {
  // BEGIN SOLUTION
  __shared__ float by_warp[32];
  const unsigned lane = threadIdx.x % warpSize;
  value = warp_sum(value);
  if (lane == 0) by_warp[threadIdx.x / warpSize] = value;
  __syncthreads();
  value = lane < blockDim.x / warpSize ? by_warp[lane] : 0.0F;
  __syncthreads();  // the next call overwrites by_warp
  return warp_sum(value);
  // END SOLUTION
}

__global__ void partial_sums(Span<const float> x, Span<float> parts) {
  // BEGIN SOLUTION
  const int first = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int i = first; i < x.size(); i += gridDim.x * blockDim.x) sum += x[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
  // END SOLUTION
}

__global__ void normalize_rows(Span<const float> x, Span<const float> weight,
                               Span<const float> bias, float eps, Span<float> y) {
  // BEGIN SOLUTION
  const int width = weight.size();
  const int row = blockIdx.x * width;
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += x[row + i];
  const float mean = block_sum(sum) / width;

  float squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    const float distance = x[row + i] - mean;
    squares += distance * distance;
  }
  const float scale = rsqrtf(block_sum(squares) / width + eps);

  for (int i = threadIdx.x; i < width; i += blockDim.x)
    y[row + i] = (x[row + i] - mean) * scale * weight[i] + bias[i];
  // END SOLUTION
}
