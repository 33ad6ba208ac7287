#pragma once

#include <memory>
#include <string>

#include "shardgrad/core/device.h"

// The fastest kernels group their sums by the number of threads, or by where a shard begins. An
// exact run asks for kernels that do neither.
namespace shardgrad::kernels {

/// The request holds for the calling thread, as long as the result or a copy of it lives.
[[nodiscard]] std::shared_ptr<const void> ask_for_same_bits();
bool same_bits_asked();

/// Devices of one kind compute the same bits.
std::string kind_of(Device device);

}  // namespace shardgrad::kernels
