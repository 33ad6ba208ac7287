#pragma once

#include <cstdint>

#include "shardgrad/core/device.h"

namespace shardgrad {

/// Tensor memory that the calling rank allocated on one device.
struct MemoryStats {
  std::int64_t live_bytes = 0;
  std::int64_t peak_bytes = 0;          ///< the highest `live_bytes` since the last reset
  std::int64_t reserved_bytes = 0;      ///< live or cached; on a GPU, by the whole process
  std::int64_t system_allocations = 0;  ///< on the CPU
};

MemoryStats memory_stats(Device device = cpu);
void reset_peak_memory_stats(Device device = cpu);
/// Returns cached memory to the system.
void empty_cache(Device device = cpu);

}  // namespace shardgrad
