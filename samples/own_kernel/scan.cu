#include <cuda_runtime.h>

#include "scan.h"

namespace {

constexpr int threads_per_block = 128;

/// Each thread takes one row.
template <class T>
__global__ void scan_rows(const Scan<T> scan) {
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (row >= scan.rows) return;
  T sum = 0;
  for (std::int64_t step = 0; step < scan.steps; ++step) {
    const std::int64_t at = row * scan.steps + (scan.from_right ? scan.steps - 1 - step : step);
    scan.y[at] = sum = scan.x[at] + scan.rate * sum;
  }
}

}  // namespace

template <class T>
const char* scan_on_gpu(const Scan<T>& scan, CUstream_st* stream) {
  // The same as scan_rows<<<blocks, threads, 0, stream>>>(scan), but it returns the status.
  cudaLaunchConfig_t launch{};
  launch.gridDim = static_cast<unsigned>((scan.rows + threads_per_block - 1) / threads_per_block);
  launch.blockDim = threads_per_block;
  launch.stream = stream;
  const cudaError_t status = cudaLaunchKernelEx(&launch, scan_rows<T>, scan);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

template const char* scan_on_gpu(const Scan<float>&, CUstream_st*);
template const char* scan_on_gpu(const Scan<double>&, CUstream_st*);
