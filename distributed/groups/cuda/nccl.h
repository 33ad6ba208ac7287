#pragma once

#include <nccl.h>

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "shardgrad/core/cuda/runtime.h"
#include "shardgrad/distributed/groups/gpu_lane.h"

namespace shardgrad::detail {

/// One NCCL communicator on one stream. The ranks have agreed on a collective before it gets here,
/// so what remains to go wrong is a link or a peer. A watchdog then aborts the communicator, which
/// ends its kernels, and makes the next collective and the next read from the card throw.
class Nccl {
 public:
  /// A collective: `host` carries NCCL's id from rank 0.
  Nccl(const GpuLane::Settings& settings, HostAlgorithms& host, cudaStream_t stream);
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  /// Aborts, unless it was closed.
  ~Nccl();

  /// Returns the point in the stream where the collective is over.
  std::shared_ptr<const CudaEvent> enqueue(const Job& job);
  /// Waits for all that was enqueued.
  void close();

 private:
  struct InFlight {
    std::shared_ptr<const CudaEvent> done;
    Signature signature;
  };

  ncclResult_t call(const Job& job);
  ncclResult_t follow_routes(const Job& job);
  void settle(ncclResult_t status, const std::string& what);
  void watch(const std::stop_token& stop);
  void inspect();
  void abort(const std::string& reason);

  GpuLane::Settings settings_;
  Gpu& gpu_ = Gpu::of(settings_.device);
  cudaStream_t stream_;

  std::mutex mutex_;  // NCCL allows one call at a time, aborting included
  ncclComm_t communicator_ = nullptr;
  std::deque<InFlight> in_flight_;
  Clock::time_point progressed_;
  std::string failure_;
  std::jthread watchdog_;
};

}  // namespace shardgrad::detail
