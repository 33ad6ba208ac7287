#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "shardgrad/core/allocator.h"
#include "shardgrad/core/error.h"

namespace shardgrad::detail {

/// The bytes behind arrays. They can be released and refilled while the arrays live on, which is
/// how a sharded parameter keeps its shape between uses.
class Storage {
 public:
  /// Starts without memory. `absence` is the error for whoever reads it in that state.
  Storage(std::int64_t bytes, Device device, std::string absence = {})
      : bytes_(bytes),
        device_(device),
        allocator_(Allocator::current(device)),
        absence_(std::move(absence)) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() { release(); }

  void acquire() {
    if (!resident()) data_ = allocator_->allocate(bytes_);
  }
  void release() {
    if (resident()) allocator_->deallocate(std::exchange(data_, nullptr), bytes_);
  }
  bool resident() const { return data_ != nullptr; }

  std::byte* data() const {
    if (!resident()) throw Error(absence_);
    return data_;
  }
  std::int64_t bytes() const { return bytes_; }
  Device device() const { return device_; }

  /// Counts in-place writes, so that backward can tell that a saved value has changed.
  std::uint64_t version() const { return version_.load(std::memory_order_relaxed); }
  void bump_version() { version_.fetch_add(1, std::memory_order_relaxed); }

 private:
  std::byte* data_ = nullptr;
  std::int64_t bytes_;
  Device device_;
  std::shared_ptr<Allocator> allocator_;  // the thread that frees may not be the one that allocated
  std::atomic<std::uint64_t> version_ = 0;
  std::string absence_;
};

}  // namespace shardgrad::detail
