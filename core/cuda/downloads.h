#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "shardgrad/core/device.h"

namespace shardgrad::detail {

/// Copies data from a card into a buffer of pinned host memory, on a separate stream. The card goes
/// on computing meanwhile, which it could not during a copy into ordinary memory.
class Downloads {
 public:
  static std::shared_ptr<Downloads> open(Device device, std::int64_t bytes);

  Downloads() = default;
  Downloads(const Downloads&) = delete;
  Downloads& operator=(const Downloads&) = delete;
  virtual ~Downloads() = default;

  virtual std::byte* buffer() const = 0;
  /// Queues a copy behind the card's work so far. Calling the returned function waits for the copy.
  virtual std::function<void()> start(std::span<const std::byte> source, std::byte* target) = 0;
  /// Makes the card's later work wait for the copies so far, so that it may reuse their sources.
  virtual void hold_back_card() noexcept = 0;
};

}  // namespace shardgrad::detail
