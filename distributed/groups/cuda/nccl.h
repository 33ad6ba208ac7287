#pragma once

#include <nccl.h>

#include <atomic>
#include <string>

#include "shardgrad/core/cuda/runtime.h"
#include "shardgrad/distributed/groups/gpu_lane.h"

namespace shardgrad::detail {

/// One NCCL communicator. The group's thread connects and closes it, and in between only the rank's
/// `NcclQueue` calls it.
class Nccl {
 public:
  Nccl(const GpuLane::Settings& settings, cudaStream_t stream)
      : settings_(settings), stream_(stream) {}
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  ~Nccl() { abort(); }

  Device device() const { return settings_.device; }
  cudaStream_t stream() const { return stream_; }
  bool connected() const { return connected_; }

  /// Creates the communicator. It is a collective, in which `host` carries NCCL's id from rank 0.
  void connect(HostAlgorithms& host);
  /// Returns when the kernel is in the stream.
  void enqueue(const Job& job);
  /// Throws if a link or a peer has failed.
  void check_health();
  void close();
  /// Ends the communicator's running kernels, unless it is closed already.
  void abort();

 private:
  ncclResult_t call(const Job& job);
  ncclResult_t follow_routes(const Job& job);
  ncclResult_t poll();
  void settle(ncclResult_t returned, const std::string& what);

  GpuLane::Settings settings_;
  cudaStream_t stream_;
  ncclComm_t communicator_ = nullptr;
  std::atomic<bool> connected_ = false;
};

}  // namespace shardgrad::detail
