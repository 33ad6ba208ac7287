#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <set>
#include <utility>

#include "shardgrad/core/memory.h"

namespace shardgrad::detail {

/// A caching allocator: fresh pages cost more than most ops, so freed blocks are kept.
/// It cuts the best-fitting block from large segments and merges free neighbours, which keeps the
/// touched memory close to the peak of live memory. Any thread may free a block.
class Allocator {
 public:
  static constexpr std::int64_t alignment = 256;

  /// The calling thread's allocator for `device`.
  static const std::shared_ptr<Allocator>& current(Device device);

  Allocator() = default;
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  ~Allocator() { release_free_segments(); }

  std::byte* allocate(std::int64_t bytes);
  void deallocate(std::byte* start, std::int64_t bytes);

  MemoryStats stats() const;
  void reset_peak();
  void empty_cache();

 private:
  void add_segment(std::int64_t bytes);
  void release_free_segments();
  void insert_free(std::byte* start, std::int64_t size);
  void erase_free(std::byte* start, std::int64_t size);

  mutable std::mutex mutex_;
  MemoryStats stats_;
  std::map<std::byte*, std::int64_t> segments_;
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::map<std::byte*, std::int64_t> free_by_address_{&nodes_};
  std::pmr::set<std::pair<std::int64_t, std::byte*>> free_by_size_{&nodes_};
};

}  // namespace shardgrad::detail
