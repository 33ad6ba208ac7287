#ifndef SHARDGRAD_WITH_CUDA

#include "shardgrad/core/check.h"
#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/core/cuda/properties.h"

namespace shardgrad::detail {

int Gpu::count() { return 0; }
Gpu& Gpu::of(Device device) { fail("device {}: this build has no CUDA back end", device); }
GpuProperties properties_of(Device device) { return Gpu::of(device).properties(); }

}  // namespace shardgrad::detail

#endif
