#pragma once

#include <list>
#include <map>
#include <optional>

#include "shardgrad/distributed/groups/cuda/nccl.h"

namespace shardgrad::detail {

/// A CUDA stream of the highest priority. Collectives need few blocks, and other ranks wait for
/// them, so they should start ahead of computation.
class PriorityStream {
 public:
  explicit PriorityStream(Device device);
  PriorityStream(const PriorityStream&) = delete;
  PriorityStream& operator=(const PriorityStream&) = delete;
  ~PriorityStream() { cudaStreamDestroy(stream_); }

  cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

/// A collective, from the program's call until the card has finished it.
struct Flight {
  Flight(Job job, std::vector<Array> arrays, Nccl& nccl)
      : job(std::move(job)),
        arrays(std::move(arrays)),
        nccl(nccl),
        gpu(Gpu::of(nccl.device())),
        ready(gpu.stream()) {}

  Job job;
  std::vector<Array> arrays;
  Nccl& nccl;
  Gpu& gpu;
  std::shared_ptr<Turn> turn = std::make_shared<Turn>();
  CudaEvent ready;
  std::optional<CudaEvent> done;  // set when it is launched
};

/// The thread that launches all of a rank's NCCL kernels, into one stream of the card and in their
/// `LaunchOrder`. It is also the watchdog: when a kernel cannot finish, it aborts the
/// communicators, and makes the next collective and the next read from the card throw.
class NcclQueue {
 public:
  NcclQueue(LaunchOrder& order, std::chrono::duration<double> timeout);
  NcclQueue(const NcclQueue&) = delete;
  NcclQueue& operator=(const NcclQueue&) = delete;
  /// Aborts the communicators, unless `drain` has finished.
  ~NcclQueue();

  Nccl& add_communicator(const GpuLane::Settings& settings);
  /// Puts the collective into the card's stream. `Turn::launch` calls it, on this queue's thread.
  void launch(const std::shared_ptr<Flight>& flight);
  /// Waits until the card has finished everything.
  void drain();

 private:
  void serve();
  void inspect();
  void abort();

  LaunchOrder& order_;
  std::chrono::duration<double> timeout_;
  std::atomic<bool> draining_ = false;

  std::mutex mutex_;  // guards streams_ and communicators_
  std::map<int, PriorityStream> streams_;
  std::list<Nccl> communicators_;

  // Used on the thread only.
  std::deque<std::shared_ptr<Flight>> in_flight_;
  Clock::time_point progressed_;

  Event served_;
  Stream thread_;  // last, so that it stops first
};

}  // namespace shardgrad::detail
