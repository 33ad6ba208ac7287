#pragma once

#include <array>
#include <cstdint>

#include "shardgrad/core/device.h"

namespace shardgrad {

/// What a tensor's memory is used for.
enum class MemoryKind : std::uint8_t {
  weights,      ///< parameters, and the 16-bit copies that autocast keeps of them
  gradients,    ///< the gradients of parameters and other leaves
  optimizer,    ///< an optimizer's state, such as Adam's moments
  activations,  ///< everything that is none of the other kinds
  gathered,     ///< a sharded unit's whole weights and gradients, while it computes
};

/// Tensor memory that the calling rank allocated on one device.
struct MemoryStats {
  std::int64_t live_bytes = 0;          ///< held by tensors now
  std::int64_t peak_bytes = 0;          ///< the highest `live_bytes` since the last reset
  std::int64_t reserved_bytes = 0;      ///< live or cached; on a GPU, by the whole process
  std::int64_t system_allocations = 0;  ///< how often the CPU's cache asked the system for memory
  std::array<std::int64_t, 5> live_by_kind{};  ///< `live_bytes`, indexed by `MemoryKind`

  /// The part of `live_bytes` that is of this kind.
  std::int64_t live(MemoryKind kind) const {
    return live_by_kind.at(static_cast<std::size_t>(kind));
  }
};

/// The calling rank's counters for a device. It does not wait for a GPU.
MemoryStats memory_stats(Device device = cpu);
/// Lowers `peak_bytes` to the present `live_bytes`, to start a new measurement.
void reset_peak_memory_stats(Device device = cpu);
/// Returns cached memory to the system.
void empty_cache(Device device = cpu);

}  // namespace shardgrad
