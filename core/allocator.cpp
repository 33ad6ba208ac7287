#include "shardgrad/core/allocator.h"

#include <algorithm>
#include <list>

#include "shardgrad/core/check.h"
#include "shardgrad/core/cuda/gpu.h"

namespace shardgrad {
namespace detail {

const std::shared_ptr<Allocator>& Allocator::current(Device device) {
  thread_local std::list<std::shared_ptr<Allocator>> allocators;
  for (const auto& allocator : allocators) {
    if (allocator->device_ == device) return allocator;
  }
  return allocators.emplace_back(std::make_shared<Allocator>(device));
}

Allocator::Allocator(Device device)
    : device_(device), gpu_(device.type == DeviceType::cuda ? &Gpu::of(device) : nullptr) {}

std::byte* Allocator::allocate(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  std::byte* start = gpu_ != nullptr ? Gpu::of(device_).allocate(bytes) : host_.allocate(bytes);
  if (start == nullptr) {
    fail("out of memory on {}: asked for {} bytes with {} live and {} reserved", device_, bytes,
         live_bytes_, reserved_bytes());
  }
  live_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  return start;
}

void Allocator::deallocate(std::byte* start, std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  live_bytes_ -= bytes;
  gpu_ != nullptr ? gpu_->deallocate(start) : host_.deallocate(start, bytes);
}

std::int64_t Allocator::reserved_bytes() const {
  return gpu_ != nullptr ? gpu_->reserved_bytes() : host_.reserved_bytes();
}

MemoryStats Allocator::stats() const {
  const std::scoped_lock lock(mutex_);
  return {live_bytes_, peak_bytes_, reserved_bytes(), host_.system_allocations()};
}

void Allocator::reset_peak() {
  const std::scoped_lock lock(mutex_);
  peak_bytes_ = live_bytes_;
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
