#pragma once

#include <cstdint>
#include <string>

#include "shardgrad/core/device.h"

struct CUstream_st;  // NOLINT(readability-identifier-naming): cudaStream_t points to it

namespace shardgrad::cuda {

/// 0 in a build without CUDA, and on a machine without a driver or a card.
int device_count();
inline bool is_available() { return device_count() > 0; }
constexpr Device device(int index = 0) { return {DeviceType::cuda, index}; }
std::string get_device_name(Device device = cuda::device());
/// In bytes.
std::int64_t get_device_memory(Device device = cuda::device());

/// Ops on a GPU only queue their work. This waits for it, as reading a value does, and throws what
/// went wrong meanwhile, such as an index out of range.
void synchronize(Device device = cuda::device());

/// The `cudaStream_t` in which all ops on that card run, and in which a kernel of your own belongs.
/// The call also makes the card this thread's current device, as a launch requires.
CUstream_st* current_stream(Device device = cuda::device());

/// Lets the calling rank's float32 products round their operands to TF32. It is off by default.
void set_allow_tf32(bool allow);
bool allow_tf32();

}  // namespace shardgrad::cuda
