#pragma once

#include <memory>
#include <string>

#include "shardgrad/core/device.h"

// In the fastest kernels, the order of additions depends on the number of threads or on where a
// shard begins, and so does the rounding. An exact run asks for kernels that depend on neither.
namespace shardgrad::kernels {

/// The request holds for the calling thread, as long as the result or a copy of it lives.
[[nodiscard]] std::shared_ptr<const void> ask_for_same_bits();
bool same_bits_asked();

/// Describes a device's hardware. Devices with the same description compute the same bits.
std::string kind_of(Device device);

}  // namespace shardgrad::kernels
