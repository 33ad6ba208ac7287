#pragma once

#include <string>

namespace shardgrad {

/// How many threads the calling rank's CPU kernels use.
int get_num_threads();
/// Sets how many threads the calling rank's CPU kernels use. Throws unless it is from 1 to 1024.
void set_num_threads(int threads);

/// The vector instructions that CPU kernels use: "avx512", "avx2" or "baseline".
/// Setting DNNL_MAX_CPU_ISA (to AVX2, say) caps them, for matrix products and all other kernels.
std::string cpu_capability();

}  // namespace shardgrad
