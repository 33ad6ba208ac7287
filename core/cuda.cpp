#include "shardgrad/core/cuda.h"

#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/core/cuda/properties.h"

namespace shardgrad::cuda {

namespace {
thread_local bool tf32_allowed = false;
}

int device_count() { return detail::Gpu::count(); }
std::string get_device_name(Device device) { return detail::properties_of(device).name; }
std::int64_t get_device_memory(Device device) { return detail::properties_of(device).memory_bytes; }
void synchronize(Device device) { detail::Gpu::of(device).synchronize(); }
CUstream_st* current_stream(Device device) { return detail::Gpu::of(device).stream(); }
void set_allow_tf32(bool allow) { tf32_allowed = allow; }
bool allow_tf32() { return tf32_allowed; }

}  // namespace shardgrad::cuda
