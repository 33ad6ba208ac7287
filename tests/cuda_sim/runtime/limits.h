#pragma once

#include <vector_types.h>

/// An H100's, but for the multiprocessors: with so few, small inputs already make kernels loop.
namespace cuda_sim::limits {

inline constexpr int multiprocessors = 2;
inline constexpr dim3 grid(2147483647, 65535, 65535);
inline constexpr dim3 block(1024, 1024, 64);
inline constexpr int block_threads = 1024;
inline constexpr int shared_bytes = 48 * 1024;
inline constexpr int shared_bytes_opt_in = 227 * 1024;
inline constexpr int parameter_bytes = 32764;

}  // namespace cuda_sim::limits
