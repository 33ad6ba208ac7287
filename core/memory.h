#pragma once

#include <array>
#include <cstdint>

#include "shardgrad/core/device.h"

namespace shardgrad {

/// What memory is for. Whatever is none of the others counts as activations.
enum class MemoryKind : std::uint8_t {
  weights,
  gradients,
  optimizer,
  activations,
  gathered,  ///< a sharded unit's whole weights and gradients, while it computes
};

/// Tensor memory that the calling rank allocated on one device.
struct MemoryStats {
  std::int64_t live_bytes = 0;
  std::int64_t peak_bytes = 0;          ///< the highest `live_bytes` since the last reset
  std::int64_t reserved_bytes = 0;      ///< live or cached; on a GPU, by the whole process
  std::int64_t system_allocations = 0;  ///< on the CPU
  std::array<std::int64_t, 5> live_by_kind{};

  std::int64_t live(MemoryKind kind) const {
    return live_by_kind.at(static_cast<std::size_t>(kind));
  }
};

MemoryStats memory_stats(Device device = cpu);
void reset_peak_memory_stats(Device device = cpu);
/// Returns cached memory to the system.
void empty_cache(Device device = cpu);

}  // namespace shardgrad
