#pragma once

#include <cstdint>
#include <string>

#include "shardgrad/core/device.h"

struct CUstream_st;  // NOLINT(readability-identifier-naming): cudaStream_t points to it

/// Finds NVIDIA GPUs, waits for their work, and sets the precision of their products.
namespace shardgrad::cuda {

/// The number of GPUs: 0 in a build without CUDA, and on a machine without a driver or a card.
int device_count();
/// Whether there is at least one GPU. It never throws.
inline bool is_available() { return device_count() > 0; }
/// The device "cuda:index". Whether that card exists is checked only when it is used.
constexpr Device device(int index = 0) { return {DeviceType::cuda, index}; }
/// The card's model, as the driver names it. Throws if there is no such card.
std::string get_device_name(Device device = cuda::device());
/// The card's total memory, in bytes.
std::int64_t get_device_memory(Device device = cuda::device());

/// Waits for all work on the card, as reading a value does: ops on a GPU only queue their work.
/// Throws any error that the work met, such as an index out of range.
void synchronize(Device device = cuda::device());

/// The `cudaStream_t` in which all ops on that card run, and in which a kernel of your own belongs.
/// The call also makes the card this thread's current device, as a launch requires.
CUstream_st* current_stream(Device device = cuda::device());

/// Lets the calling rank's float32 products round their operands to TF32. It is off by default.
void set_allow_tf32(bool allow);
/// What `set_allow_tf32` last set on the calling rank.
bool allow_tf32();

}  // namespace shardgrad::cuda
