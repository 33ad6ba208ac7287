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

struct RoundedCopy;

/// The bytes behind arrays. They can be released and refilled while the arrays live on, which is
/// how a sharded parameter keeps its shape between uses.
class Storage {
 public:
  /// Starts without memory. Reading it in that state throws an Error with the message `absence`.
  /// Given `borrowed` memory, `acquire` and `release` only allow and forbid access to that memory.
  Storage(std::int64_t bytes, Device device, std::string absence,
          std::shared_ptr<std::byte> borrowed)
      : bytes_(bytes),
        device_(device),
        allocator_(Allocator::current(device)),
        borrowed_(std::move(borrowed)),
        absence_(std::move(absence)) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() { release(); }

  void acquire() {
    if (!resident()) data_ = borrowed_ ? borrowed_.get() : allocator_->allocate(bytes_, kind_);
  }
  void release() {
    if (resident() && !borrowed_) allocator_->deallocate(data_, bytes_, kind_);
    data_ = nullptr;
    rounded_copy = nullptr;
  }
  bool resident() const { return data_ != nullptr; }

  std::byte* data() const {
    if (!resident()) throw Error(absence_);
    return data_;
  }
  std::int64_t bytes() const { return bytes_; }
  Device device() const { return device_; }

  /// Frees the storage's own bytes and uses `memory`, which another owner allocated. Nothing is
  /// copied. A null pointer leaves the storage released.
  void borrow(std::shared_ptr<std::byte> memory) {
    release();
    borrowed_ = std::move(memory);
    data_ = borrowed_.get();
  }
  bool borrowed() const { return borrowed_ != nullptr; }

  MemoryKind kind() const { return kind_; }
  void classify(MemoryKind kind) {
    if (kind == kind_) return;
    if (resident() && !borrowed_) allocator_->reclassify(bytes_, kind_, kind);
    kind_ = kind;
  }

  /// Counts in-place writes, so that backward can tell that a saved value has changed.
  std::uint64_t version() const { return version_.load(std::memory_order_relaxed); }
  void bump_version() { version_.fetch_add(1, std::memory_order_relaxed); }
  /// Whether the user's program has been given a pointer to the bytes. Writes through that pointer
  /// do not change the version.
  bool exposed() const { return exposed_.load(std::memory_order_relaxed); }
  void expose() { exposed_.store(true, std::memory_order_relaxed); }

  std::shared_ptr<RoundedCopy> rounded_copy;  ///< see kernels/rounded_weights.h

 private:
  std::byte* data_ = nullptr;
  std::int64_t bytes_;
  Device device_;
  std::shared_ptr<Allocator> allocator_;  // the thread that frees may not be the one that allocated
  std::shared_ptr<std::byte> borrowed_;
  MemoryKind kind_ = MemoryKind::activations;
  std::atomic<std::uint64_t> version_ = 0;
  std::atomic<bool> exposed_ = false;
  std::string absence_;
};

}  // namespace shardgrad::detail
