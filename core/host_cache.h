#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory_resource>
#include <set>
#include <utility>
#include <vector>

namespace shardgrad::detail {

/// Host memory for tensors. Getting fresh pages from the system costs more than most ops, so freed
/// blocks are kept. The cache cuts the best-fitting block from large segments and merges free
/// neighbours, which keeps the touched memory close to the peak of live memory.
class HostCache {
 public:
  static constexpr std::int64_t alignment = 256;

  HostCache() = default;
  HostCache(const HostCache&) = delete;
  HostCache& operator=(const HostCache&) = delete;
  ~HostCache() { release_free_segments(); }

  /// Returns null if the system is out of memory.
  std::byte* allocate(std::int64_t bytes);
  void deallocate(std::byte* start, std::int64_t bytes);
  void empty_cache();

  std::int64_t reserved_bytes() const { return reserved_bytes_; }
  std::int64_t system_allocations() const { return system_allocations_; }

 private:
  std::byte* cut(std::int64_t size);
  void merge(std::byte* start, std::int64_t size);
  bool add_segment(std::int64_t bytes);
  void release_free_segments();
  void insert_free(std::byte* start, std::int64_t size);
  void erase_free(std::byte* start, std::int64_t size);

  std::int64_t reserved_bytes_ = 0;
  std::int64_t system_allocations_ = 0;
  /// Freed blocks of the smallest size, which are reused without a search or a merge.
  std::vector<std::byte*> spares_;
  std::map<std::byte*, std::int64_t> segments_;
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::map<std::byte*, std::int64_t> free_by_address_{&nodes_};
  std::pmr::set<std::pair<std::int64_t, std::byte*>> free_by_size_{&nodes_};
};

}  // namespace shardgrad::detail
