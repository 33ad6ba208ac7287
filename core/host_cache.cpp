#include "shardgrad/core/host_cache.h"

#include <sys/mman.h>

#include <algorithm>

#include "shardgrad/core/shape.h"

#ifdef SHARDGRAD_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace shardgrad::detail {
namespace {

// Segments are large, because pages that are never touched cost nothing, and free blocks can merge
// only within a segment.
constexpr std::int64_t smallest_segment = std::int64_t{256} << 20;
constexpr std::int64_t huge_page = std::int64_t{2} << 20;

// To AddressSanitizer a segment is one allocation, so it must be told which bytes are in use.
#ifdef SHARDGRAD_ASAN
constexpr std::int64_t red_zone = HostCache::alignment;
void forbid(std::byte* start, std::int64_t bytes) { ASAN_POISON_MEMORY_REGION(start, bytes); }
void permit(std::byte* start, std::int64_t bytes) { ASAN_UNPOISON_MEMORY_REGION(start, bytes); }
#else
constexpr std::int64_t red_zone = 0;
void forbid(std::byte* /*start*/, std::int64_t /*bytes*/) {}
void permit(std::byte* /*start*/, std::int64_t /*bytes*/) {}
#endif

std::int64_t block_size(std::int64_t bytes) {
  return round_up(std::max<std::int64_t>(bytes, 1), HostCache::alignment) + red_zone;
}

}  // namespace

std::byte* HostCache::allocate(std::int64_t bytes) {
  const std::int64_t size = block_size(bytes);
  const bool spare = size == block_size(1) && !spares_.empty();
  std::byte* start = spare ? spares_.back() : cut(size);
  if (spare) spares_.pop_back();
  if (start == nullptr) return nullptr;
  forbid(start, size);
  permit(start, bytes);
  return start;
}

void HostCache::deallocate(std::byte* start, std::int64_t bytes) {
  constexpr std::size_t most_spares = 256;
  const std::int64_t size = block_size(bytes);
  forbid(start, size);
  size == block_size(1) && spares_.size() < most_spares ? spares_.push_back(start)
                                                        : merge(start, size);
}

std::byte* HostCache::cut(std::int64_t size) {
  auto fit = free_by_size_.lower_bound({size, nullptr});
  if (fit == free_by_size_.end()) {
    if (!add_segment(size)) return nullptr;
    fit = free_by_size_.lower_bound({size, nullptr});
  }
  const auto [available, start] = *fit;
  erase_free(start, available);
  if (available > size) insert_free(start + size, available - size);
  return start;
}

void HostCache::merge(std::byte* start, std::int64_t size) {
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

bool HostCache::add_segment(std::int64_t bytes) {
  const std::int64_t size = std::max(round_up(bytes, huge_page), smallest_segment);
  const auto map = [&] {
    return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  };
  void* mapping = map();
  if (mapping == MAP_FAILED) {
    release_free_segments();
    mapping = map();
  }
  if (mapping == MAP_FAILED) return false;
  madvise(mapping, size, MADV_HUGEPAGE);  // a hint: fewer page faults and TLB misses
  auto* start = static_cast<std::byte*>(mapping);
  segments_.emplace(start, size);
  insert_free(start, size);
  reserved_bytes_ += size;
  ++system_allocations_;
  return true;
}

void HostCache::release_free_segments() {
  for (std::byte* spare : std::exchange(spares_, {})) merge(spare, block_size(1));
  std::erase_if(segments_, [&](const auto& segment) {
    const auto [start, size] = segment;
    if (!free_by_size_.contains({size, start})) return false;
    erase_free(start, size);
    permit(start, size);
    munmap(start, size);
    reserved_bytes_ -= size;
    return true;
  });
}

void HostCache::insert_free(std::byte* start, std::int64_t size) {
  free_by_address_.emplace(start, size);
  free_by_size_.emplace(size, start);
}

void HostCache::erase_free(std::byte* start, std::int64_t size) {
  free_by_address_.erase(start);
  free_by_size_.erase({size, start});
}

void HostCache::empty_cache() {
  release_free_segments();
  for (const auto& [start, size] : free_by_address_) {
    const auto address = reinterpret_cast<std::intptr_t>(start);
    const std::int64_t skipped = round_up(address, huge_page) - address;
    const std::int64_t whole_pages = (size - skipped) / huge_page * huge_page;
    if (whole_pages > 0) madvise(start + skipped, whole_pages, MADV_DONTNEED);
  }
}

}  // namespace shardgrad::detail
