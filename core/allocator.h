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

  explicit Allocator(Device device = cpu);

  std::byte* allocate(std::int64_t bytes);
  void deallocate(std::byte* start, std::int64_t bytes);

  MemoryStats stats() const;
  void reset_peak();
  void empty_cache();

 private:
  std::int64_t reserved_bytes() const;

  Device device_;
  Gpu* gpu_;  // null on the CPU
  mutable std::mutex mutex_;
  HostCache host_;
  std::int64_t live_bytes_ = 0;
  std::int64_t peak_bytes_ = 0;
};

}  // namespace shardgrad::detail
