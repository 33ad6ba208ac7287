#include "shardgrad/core/allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <list>

#include "shardgrad/core/check.h"

#ifdef SHARDGRAD_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace shardgrad {
namespace detail {
namespace {

// Pages that are never touched cost nothing, and large segments merge well.
constexpr std::int64_t smallest_segment = std::int64_t{256} << 20;
constexpr std::int64_t huge_page = std::int64_t{2} << 20;

// AddressSanitizer cannot see inside a cache unless it is told.
#ifdef SHARDGRAD_ASAN
constexpr std::int64_t red_zone = Allocator::alignment;
void forbid(std::byte* start, std::int64_t bytes) { ASAN_POISON_MEMORY_REGION(start, bytes); }
void permit(std::byte* start, std::int64_t bytes) { ASAN_UNPOISON_MEMORY_REGION(start, bytes); }
#else
constexpr std::int64_t red_zone = 0;
void forbid(std::byte* /*start*/, std::int64_t /*bytes*/) {}
void permit(std::byte* /*start*/, std::int64_t /*bytes*/) {}
#endif

std::int64_t block_size(std::int64_t bytes) {
  return round_up(std::max<std::int64_t>(bytes, 1), Allocator::alignment) + red_zone;
}

}  // namespace

const std::shared_ptr<Allocator>& Allocator::current(Device device) {
  thread_local std::list<std::pair<Device, std::shared_ptr<Allocator>>> allocators;
  for (const auto& [owner, allocator] : allocators) {
    if (owner == device) return allocator;
  }
  check(device.type == DeviceType::cpu, "device {}: this build has no CUDA back end", device);
  return allocators.emplace_back(device, std::make_shared<Allocator>()).second;
}

std::byte* Allocator::allocate(std::int64_t bytes) {
  const std::int64_t size = block_size(bytes);
  const std::scoped_lock lock(mutex_);
  auto fit = free_by_size_.lower_bound({size, nullptr});
  if (fit == free_by_size_.end()) {
    add_segment(bytes);
    fit = free_by_size_.lower_bound({size, nullptr});
  }
  const auto [available, start] = *fit;
  erase_free(start, available);
  if (available > size) insert_free(start + size, available - size);
  stats_.live_bytes += bytes;
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.live_bytes);
  forbid(start, size);
  permit(start, bytes);
  return start;
}

void Allocator::deallocate(std::byte* start, std::int64_t bytes) {
  std::int64_t size = block_size(bytes);
  forbid(start, size);
  const std::scoped_lock lock(mutex_);
  stats_.live_bytes -= bytes;
  // Segments can be adjacent, but a block never spans two.
  const auto after = free_by_address_.find(start + size);
  if (after != free_by_address_.end() && !segments_.contains(after->first)) {
    size += after->second;
    erase_free(after->first, after->second);
  }
  const auto next = free_by_address_.lower_bound(start);
  if (next != free_by_address_.begin() && !segments_.contains(start)) {
    const auto [before, before_size] = *std::prev(next);
    if (before + before_size == start) {
      erase_free(before, before_size);
      start = before;
      size += before_size;
    }
  }
  insert_free(start, size);
}

void Allocator::add_segment(std::int64_t bytes) {
  const std::int64_t size = std::max(round_up(block_size(bytes), huge_page), smallest_segment);
  const auto map = [&] {
    return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  };
  void* mapping = map();
  if (mapping == MAP_FAILED) {
    release_free_segments();
    mapping = map();
  }
  check(mapping != MAP_FAILED, "out of memory: asked for {} bytes with {} live and {} reserved",
        bytes, stats_.live_bytes, stats_.reserved_bytes);
  madvise(mapping, size, MADV_HUGEPAGE);  // a hint: fewer page faults and TLB misses
  auto* start = static_cast<std::byte*>(mapping);
  segments_.emplace(start, size);
  insert_free(start, size);
  stats_.reserved_bytes += size;
  ++stats_.system_allocations;
}

void Allocator::release_free_segments() {
  std::erase_if(segments_, [&](const auto& segment) {
    const auto [start, size] = segment;
    if (!free_by_size_.contains({size, start})) return false;
    erase_free(start, size);
    permit(start, size);
    munmap(start, size);
    stats_.reserved_bytes -= size;
    return true;
  });
}

void Allocator::insert_free(std::byte* start, std::int64_t size) {
  free_by_address_.emplace(start, size);
  free_by_size_.emplace(size, start);
}

void Allocator::erase_free(std::byte* start, std::int64_t size) {
  free_by_address_.erase(start);
  free_by_size_.erase({size, start});
}

MemoryStats Allocator::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void Allocator::reset_peak() {
  const std::scoped_lock lock(mutex_);
  stats_.peak_bytes = stats_.live_bytes;
}

void Allocator::empty_cache() {
  const std::scoped_lock lock(mutex_);
  release_free_segments();
  for (const auto& [start, size] : free_by_address_) {
    const auto address = reinterpret_cast<std::intptr_t>(start);
    const std::int64_t skipped = round_up(address, huge_page) - address;
    const std::int64_t whole_pages = (size - skipped) / huge_page * huge_page;
    if (whole_pages > 0) madvise(start + skipped, whole_pages, MADV_DONTNEED);
  }
}

}  // namespace detail

MemoryStats memory_stats(Device device) { return detail::Allocator::current(device)->stats(); }
void reset_peak_memory_stats(Device device) { detail::Allocator::current(device)->reset_peak(); }
void empty_cache(Device device) { detail::Allocator::current(device)->empty_cache(); }

}  // namespace shardgrad
