#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "shardgrad/core/host_cache.h"
#include "shardgrad/core/memory.h"

namespace shardgrad::detail {

class Gpu;

/// One rank's tensor memory on one device, and its counters. Any thread may free a block.
class Allocator {
 public:
  static constexpr std::int64_t alignment = HostCache::alignment;

  /// The calling thread's allocator for `device`.
  static const std::shared_ptr<Allocator>& current(Device device);

  /// Makes it the calling thread's, for a helper that works on a rank's behalf.
  static void adopt(const std::shared_ptr<Allocator>& allocator);

  explicit Allocator(Device device = cpu);

  std::byte* allocate(std::int64_t bytes, MemoryKind kind = MemoryKind::activations);
  void deallocate(std::byte* start, std::int64_t bytes, MemoryKind kind = MemoryKind::activations);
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
