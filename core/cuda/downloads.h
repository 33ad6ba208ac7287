#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "shardgrad/core/device.h"

namespace shardgrad::detail {

/// Copies from a card into a buffer of pinned memory, on a stream of their own. The card goes on
/// computing meanwhile, which it could not if the memory were ordinary.
class Downloads {
 public:
  static std::shared_ptr<Downloads> open(Device device, std::int64_t bytes);

  Downloads() = default;
  Downloads(const Downloads&) = delete;
  Downloads& operator=(const Downloads&) = delete;
  virtual ~Downloads() = default;

  virtual std::byte* buffer() const = 0;
  /// The copy follows what the card has been given so far. The result makes the host wait for it.
  virtual std::function<void()> start(std::span<const std::byte> source, std::byte* target) = 0;
  /// The card's later work waits for the copies so far, and may then reuse their sources.
  virtual void hold_back_card() noexcept = 0;
};

}  // namespace shardgrad::detail
