#include "shardgrad/core/allocator.h"

#include <algorithm>
#include <list>

#include "shardgrad/core/check.h"
#include "shardgrad/core/cuda/gpu.h"

namespace shardgrad {
namespace detail {

namespace {
// One allocator for each device. They are thread-local because a rank can be a thread, and each
// rank counts its own memory.
thread_local std::list<std::shared_ptr<Allocator>> allocators;
}  // namespace

const std::shared_ptr<Allocator>& Allocator::current(Device device) {
  for (const auto& allocator : allocators) {
    if (allocator->device_ == device) return allocator;
  }
  return allocators.emplace_back(std::make_shared<Allocator>(device));
}

void Allocator::adopt(const std::shared_ptr<Allocator>& allocator) {
  allocators.remove_if([&](const auto& own) { return own->device_ == allocator->device_; });
  allocators.push_back(allocator);
}

Allocator::Allocator(Device device)
    : device_(device), gpu_(device.type == DeviceType::cuda ? &Gpu::of(device) : nullptr) {}

std::byte* Allocator::allocate(std::int64_t bytes, MemoryKind kind) {
  const std::scoped_lock lock(mutex_);
  std::byte* start = gpu_ != nullptr ? Gpu::of(device_).allocate(bytes) : host_.allocate(bytes);
  if (start == nullptr) {
    fail("out of memory on {}: asked for {} bytes with {} live and {} reserved", device_, bytes,
         stats_.live_bytes, reserved_bytes());
  }
  count(bytes, kind);
  return start;
}

void Allocator::deallocate(std::byte* start, std::int64_t bytes, MemoryKind kind) {
  const std::scoped_lock lock(mutex_);
  count(-bytes, kind);
  gpu_ != nullptr ? gpu_->deallocate(start) : host_.deallocate(start, bytes);
}

void Allocator::reclassify(std::int64_t bytes, MemoryKind from, MemoryKind to) {
  const std::scoped_lock lock(mutex_);
  count(-bytes, from);
  count(bytes, to);
}

void Allocator::count(std::int64_t bytes, MemoryKind kind) {
  stats_.live_by_kind[static_cast<std::size_t>(kind)] += bytes;
  stats_.live_bytes += bytes;
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.live_bytes);
}

std::int64_t Allocator::reserved_bytes() const {
  return gpu_ != nullptr ? gpu_->reserved_bytes() : host_.reserved_bytes();
}

MemoryStats Allocator::stats() const {
  const std::scoped_lock lock(mutex_);
  MemoryStats stats = stats_;
  stats.reserved_bytes = reserved_bytes();
  stats.system_allocations = host_.system_allocations();
  return stats;
}

void Allocator::reset_peak() {
  const std::scoped_lock lock(mutex_);
  stats_.peak_bytes = stats_.live_bytes;
}

void Allocator::empty_cache() {
  const std::scoped_lock lock(mutex_);
  gpu_ != nullptr ? Gpu::of(device_).empty_cache() : host_.empty_cache();
}

}  // namespace detail

MemoryStats memory_stats(Device device) { return detail::Allocator::current(device)->stats(); }
void reset_peak_memory_stats(Device device) { detail::Allocator::current(device)->reset_peak(); }
void empty_cache(Device device) { detail::Allocator::current(device)->empty_cache(); }

}  // namespace shardgrad
