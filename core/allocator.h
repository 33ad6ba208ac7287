#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "shardgrad/core/host_cache.h"
#include "shardgrad/core/memory.h"

// Every tensor's memory is requested through an allocator, which counts the bytes for
// `memory_stats`. The blocks themselves come from host_cache.h on the CPU, and from the card's
// memory pool on a GPU.
namespace shardgrad::detail {

class Gpu;

/// Hands out and counts one rank's tensor memory on one device. Any thread may free a block.
class Allocator {
 public:
  static constexpr std::int64_t alignment = HostCache::alignment;

  /// The calling thread's allocator for `device`.
  static const std::shared_ptr<Allocator>& current(Device device);

  /// Makes `allocator` the calling thread's, so that what a worker thread allocates for a rank
  /// counts as that rank's memory.
  static void adopt(const std::shared_ptr<Allocator>& allocator);

  explicit Allocator(Device device = cpu);

  /// Throws if the device is out of memory.
  std::byte* allocate(std::int64_t bytes, MemoryKind kind = MemoryKind::activations);
  void deallocate(std::byte* start, std::int64_t bytes, MemoryKind kind = MemoryKind::activations);
  /// Moves live bytes from one kind's counter to another's.
  void reclassify(std::int64_t bytes, MemoryKind from, MemoryKind to);

  MemoryStats stats() const;
  void reset_peak();
  void empty_cache();

 private:
  std::int64_t reserved_bytes() const;
  void count(std::int64_t bytes, MemoryKind kind);

  Device device_;
  Gpu* gpu_;  // null on the CPU
  mutable std::mutex mutex_;
  HostCache host_;
  MemoryStats stats_;
};

}  // namespace shardgrad::detail
