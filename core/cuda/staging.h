#pragma once

#include <array>
#include <cstddef>
#include <mutex>
#include <optional>
#include <span>

#include "shardgrad/core/cuda/runtime.h"

namespace shardgrad::detail {

/// Uploads through a ring of pinned buffers, because a copy from ordinary memory may wait for all
/// that the stream has queued. The host waits only if it gets a whole ring ahead of the card.
class UploadRing {
 public:
  void upload(std::span<const std::byte> host, std::byte* device, cudaStream_t stream);

 private:
  static constexpr std::size_t segment_bytes = std::size_t{8} << 20U;
  struct Segment {
    std::byte* pinned = nullptr;  // kept for the life of the process
    std::optional<CudaEvent> drained;
  };

  std::mutex mutex_;
  std::array<Segment, 8> segments_;
  std::size_t current_ = 0;
  std::size_t used_ = 0;
};

}  // namespace shardgrad::detail
