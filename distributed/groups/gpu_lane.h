#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/distributed/groups/algorithms.h"

namespace shardgrad::detail {

/// Orders one collective against the card's compute stream. The host never waits for the card.
class GpuTicket {
 public:
  GpuTicket() = default;
  GpuTicket(const GpuTicket&) = delete;
  GpuTicket& operator=(const GpuTicket&) = delete;
  /// Joins, so that memory freed afterwards is not reused too early.
  virtual ~GpuTicket() = default;

  virtual bool finished() const = 0;
  /// Makes later computation wait for the collective.
  virtual void join() = 0;
};

/// A group's collectives on one card, on a stream of their own.
class GpuLane {
 public:
  struct Settings {
    Device device;
    int rank;
    int size;
    /// Otherwise the data goes through the host, which also works for ranks that share a card.
    bool nccl;
    std::chrono::duration<double> timeout;
  };
  static std::unique_ptr<GpuLane> open(const Settings& settings, HostAlgorithms& host);

  GpuLane() = default;
  GpuLane(const GpuLane&) = delete;
  GpuLane& operator=(const GpuLane&) = delete;
  virtual ~GpuLane() = default;

  virtual Device device() const = 0;
  /// On the rank's thread: the collective will see all that has been computed so far.
  virtual std::unique_ptr<GpuTicket> issue() = 0;
  /// On the group's thread, once the ranks agree. Returns the stream, which now waits for `ticket`.
  virtual CUstream_st* prepare(const Job& job, GpuTicket& ticket) = 0;
  /// After that. Returns the bytes sent other than by the host.
  virtual std::int64_t run(const Job& job, GpuTicket& ticket) = 0;
  /// On the group's thread, once all ranks are leaving.
  virtual void close() = 0;
};

}  // namespace shardgrad::detail
