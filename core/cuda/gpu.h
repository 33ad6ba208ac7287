#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "shardgrad/core/device.h"

struct CUstream_st;  // NOLINT(readability-identifier-naming)

namespace shardgrad::detail {

#ifdef SHARDGRAD_WITH_CUDA
inline constexpr bool built_with_cuda = true;
#else
inline constexpr bool built_with_cuda = false;
#endif

/// A kernel cannot throw. The first to meet a bad index fills this in, and skips the element; the
/// next synchronisation throws.
struct IndexFault {
  int raised;
  bool is_class;   // a target of cross-entropy
  const char* op;  // a literal in host memory
  std::int64_t value;
  std::int64_t limit;
};

struct GpuProperties {
  std::string name;
  int multiprocessors;
  int compute_capability;  // 90 for sm_90
  std::int64_t memory_bytes;
};

/// A point in a stream, with the time at which the card got there.
class GpuMark {
 public:
  GpuMark() = default;
  GpuMark(const GpuMark&) = delete;
  GpuMark& operator=(const GpuMark&) = delete;
  virtual ~GpuMark() = default;

  /// Waits until the card has reached both marks.
  virtual double seconds_since(const GpuMark& earlier) const = 0;
  /// An NVTX range, which Nsight shows, for as long as the result lives.
  virtual std::shared_ptr<void> open_range(const std::string& name) const = 0;
};

/// One card. Every thread computes on it through the same stream, so tensors can pass between
/// threads, and memory can be reused as soon as it is freed. Code that uses memory on another
/// stream must keep that memory alive until it has made the card's own stream wait for that use.
class Gpu {
 public:
  static int count();
  /// The card of `device`, which also becomes the calling thread's current CUDA device. Throws,
  /// with the reason, if there is no such card.
  static Gpu& of(Device device);

  Gpu() = default;
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  virtual ~Gpu() = default;

  virtual const GpuProperties& properties() const = 0;
  virtual CUstream_st* stream() const = 0;
  /// Marks the present point in `stream`, or in the card's own stream if that is null.
  virtual std::shared_ptr<const GpuMark> mark(CUstream_st* stream) = 0;
  /// The record in which kernels report a bad index. Both the host and the card can access it.
  virtual IndexFault* index_fault() const = 0;

  /// Allocates in stream order, from a pool that keeps what is freed. Null if the card is full.
  virtual std::byte* allocate(std::int64_t bytes) = 0;
  virtual void deallocate(std::byte* start) noexcept = 0;
  virtual std::int64_t reserved_bytes() const = 0;
  virtual void empty_cache() = 0;

  /// Returns without waiting for the card; `host` may be reused at once.
  virtual void upload(std::span<const std::byte> host, std::byte* device) = 0;
  /// Waits for the card's work and for the copy.
  virtual void download(const std::byte* device, std::span<std::byte> host) = 0;
  /// The copy runs after the work that either card has queued so far, and before their later work.
  virtual void copy_to(Gpu& other, std::span<const std::byte> source, std::byte* target) = 0;

  virtual void synchronize() = 0;
  /// Makes the next synchronisation throw `message`. Any thread may call it.
  virtual void report_failure(const std::string& message) = 0;
};

}  // namespace shardgrad::detail
