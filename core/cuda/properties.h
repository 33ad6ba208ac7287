#pragma once

#include "shardgrad/core/cuda/gpu.h"

namespace shardgrad::detail {

/// Asks the driver without opening the card, which would take hundreds of megabytes on it.
GpuProperties properties_of(Device device);

}  // namespace shardgrad::detail
