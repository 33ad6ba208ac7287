#ifndef SHARDGRAD_WITH_CUDA

#include "shardgrad/core/check.h"
#include "shardgrad/core/cuda/gpu.h"

namespace shardgrad::detail {

int Gpu::count() { return 0; }
Gpu& Gpu::of(Device device) { fail("device {}: this build has no CUDA back end", device); }

}  // namespace shardgrad::detail

#endif
