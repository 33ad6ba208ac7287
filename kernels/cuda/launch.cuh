#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <type_traits>

#include "shardgrad/core/cuda/runtime.h"

// Kernels get dynamic shared memory and are launched only through these two functions, which lets
// the simulator in tests/ run the same sources on a CPU.

namespace shardgrad::cuda {

#ifdef __CUDACC__
__device__ __forceinline__ std::byte* dynamic_shared_memory() {
  extern __shared__ __align__(16) unsigned char block_memory[];
  return reinterpret_cast<std::byte*>(block_memory);
}
#else
std::byte* dynamic_shared_memory();  // NOLINT(*-redundant-declaration): the simulator defines it
#endif

}  // namespace shardgrad::cuda

namespace shardgrad::kernels::cuda {

struct Grid {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
};

template <class... Parameters>
void enqueue(detail::Gpu& gpu, void (*kernel)(Parameters...), Grid grid,
             std::type_identity_t<Parameters>... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = gpu.stream();
  detail::check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "a kernel launch");
}

}  // namespace shardgrad::kernels::cuda
