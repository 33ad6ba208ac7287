#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cuda_sim/machine/arena.h"
#include "cuda_sim/machine/nan_byte.h"

namespace cuda_sim {

/// Whether bytes that should be NaN were written to. Restores them, so that a mistake is reported
/// once. Always false under AddressSanitizer, which has caught the write to poisoned bytes itself.
bool repair(std::span<std::byte> unused);

/// Device memory or pinned host memory.
struct Allocation {
  static constexpr int host = -1;
  /// Where it stands in stream order, which lags behind the host's calls.
  enum class Stage : std::uint8_t { promised, live, freed };

  std::byte* data = nullptr;
  std::size_t size = 0;
  int device = host;
  bool pooled = false;
  bool free_requested = false;
  Stage stage = Stage::promised;
};
using AllocationPtr = std::shared_ptr<Allocation>;

/// A device's memory, as the host's calls have left it.
struct Usage {
  std::size_t total = 0;
  std::size_t pooled = 0;
  std::size_t pooled_peak = 0;
  /// The other devices that may access the pool.
  DeviceSet pool_peers = no_devices;
};
Usage& usage(int device);
std::size_t capacity();

// An allocation's life. The host calls `allocate` and `request_free`; streams reach the other two.
/// Null if the device is full.
AllocationPtr allocate(int device, std::size_t size, bool pooled);
void begin_life(Allocation& allocation);
void request_free(Allocation& allocation);
void end_life(const AllocationPtr& allocation);

/// Bytes that the host has freed but the streams have not.
std::size_t bytes_awaiting_free();

/// The allocation that holds `address` or ends there, or null. Remembers freed ones for a while.
AllocationPtr find_allocation(const void* address);

/// What work on `device` may touch.
DeviceSet reachable_from(int device);

/// Throws if something wrote just outside the allocation.
void check_guards(const Allocation& allocation);

/// The memory that a piece of work uses: checked when it is enqueued, and again when it runs.
class Footprint {
 public:
  /// The range must lie in one allocation that the host has not freed.
  const Allocation& add(const char* name, const void* start, std::size_t bytes);
  /// The same, and `device` must be able to access it.
  void add_for(int device, const char* name, const void* start, std::size_t bytes);
  void check_live() const;

 private:
  struct Use {
    const char* name;
    AllocationPtr allocation;
  };
  std::vector<Use> uses_;
};

inline bool is_aligned(const void* pointer, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0;
}

inline bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(a);
  const auto second = reinterpret_cast<std::uintptr_t>(b);
  return a_bytes > 0 && b_bytes > 0 && first < second + b_bytes && second < first + a_bytes;
}

}  // namespace cuda_sim
