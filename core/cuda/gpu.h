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

  /// Waits for both.
  virtual double seconds_since(const GpuMark& earlier) const = 0;
  /// An NVTX range, which Nsight shows, for as long as the result lives.
  virtual std::shared_ptr<void> open_range(const std::string& name) const = 0;
};

/// One card. Every thread computes on it through the same stream, so tensors can pass between
/// threads, and memory can be reused as soon as it is freed. Whoever uses memory on another stream
/// keeps it alive until this one has been made to wait.
class Gpu {
 public:
  static int count();
  /// Also makes it the calling thread's current device. Throws, with the reason, if there is none.
  static Gpu& of(Device device);

  Gpu() = default;
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  virtual ~Gpu() = default;

  virtual const GpuProperties& properties() const = 0;
  virtual CUstream_st* stream() const = 0;
  /// With a null stream, in the card's own.
  virtual std::shared_ptr<const GpuMark> mark(CUstream_st* stream) = 0;
  /// Kernels can write to it.
  virtual IndexFault* index_fault() const = 0;

  /// In stream order, from a pool that keeps what is freed. Null if the card is full.
  virtual std::byte* allocate(std::int64_t bytes) = 0;
  virtual void deallocate(std::byte* start) noexcept = 0;
  virtual std::int64_t reserved_bytes() const = 0;
  virtual void empty_cache() = 0;

  /// Returns without waiting for the card; `host` may be reused at once.
  virtual void upload(std::span<const std::byte> host, std::byte* device) = 0;
  /// Synchronises.
  virtual void download(const std::byte* device, std::span<std::byte> host) = 0;
  /// In the order of both cards' streams.
  virtual void copy_to(Gpu& other, std::span<const std::byte> source, std::byte* target) = 0;

  virtual void synchronize() = 0;
  /// From any thread: the next synchronisation throws `message`, as results are in doubt.
  virtual void report_failure(const std::string& message) = 0;
};

}  // namespace shardgrad::detail
