#include "shardgrad/core/cuda/staging.h"

#include <algorithm>

#include "shardgrad/core/cuda/driver_lock.h"

namespace shardgrad::detail {

void UploadRing::upload(std::span<const std::byte> host, std::byte* device, cudaStream_t stream) {
  const std::scoped_lock lock(mutex_);
  while (!host.empty()) {
    if (used_ == segment_bytes) {
      segments_[current_].drained.emplace(stream);
      current_ = (current_ + 1) % segments_.size();
      used_ = 0;
    }
    Segment& segment = segments_[current_];
    if (segment.drained) segment.drained->wait();
    segment.drained.reset();
    if (segment.pinned == nullptr) {
      const DriverLock pinning;
      void* memory = nullptr;
      check_cuda(cudaHostAlloc(&memory, segment_bytes, cudaHostAllocPortable), "cudaHostAlloc");
      segment.pinned = static_cast<std::byte*>(memory);
    }

    const std::size_t count = std::min(host.size(), segment_bytes - used_);
    std::ranges::copy(host.first(count), segment.pinned + used_);
    check_cuda(
        cudaMemcpyAsync(device, segment.pinned + used_, count, cudaMemcpyHostToDevice, stream),
        "cudaMemcpyAsync");
    used_ += round_up(static_cast<std::int64_t>(count), 256);
    host = host.subspan(count);
    device += count;
  }
}

}  // namespace shardgrad::detail
