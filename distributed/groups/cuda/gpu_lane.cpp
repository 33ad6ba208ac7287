#include "shardgrad/distributed/groups/gpu_lane.h"

#include <optional>
#include <vector>

#include "shardgrad/distributed/groups/cuda/nccl.h"

namespace shardgrad::detail {
namespace {

class Ticket final : public GpuTicket {
 public:
  explicit Ticket(Device device) : ready(Gpu::of(device).stream()), device_(device) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() override {
    try {
      join();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): CUDA is broken, and will say so again
    }
  }

  bool finished() const override { return !done || done->reached(); }
  void join() override {
    if (done && !std::exchange(joined_, true)) done->hold_back(Gpu::of(device_).stream());
  }

  CudaEvent ready;
  std::shared_ptr<const CudaEvent> done;  // null if the host saw the collective end

 private:
  Device device_;
  bool joined_ = false;
};

/// What a rank sends in NCCL's ring algorithms.
std::int64_t ring_traffic(const Job& job, int rank, int size) {
  if (!job.routes.empty()) {
    std::int64_t sent = -job.routes[rank].sent.size;
    for (const Route& route : job.routes) sent += route.sent.size;
    return sent;
  }
  const std::int64_t whole = std::max(std::ssize(job.input), std::ssize(job.output));
  if (job.signature.kind == Collective::broadcast || job.signature.kind == Collective::send)
    return (rank + 1) % size == job.signature.source ? 0 : whole;
  return (job.signature.kind == Collective::all_reduce ? 2 : 1) * whole * (size - 1) / size;
}

class Lane final : public GpuLane {
 public:
  Lane(const Settings& settings, HostAlgorithms& host) : settings_(settings), host_(host) {
    Gpu::of(settings.device);
    // A collective needs few blocks, and other ranks wait for them, so they go first.
    int lowest = 0;
    int highest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
               "cudaDeviceGetStreamPriorityRange");
    check_cuda(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
               "cudaStreamCreate");
  }
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() override {
    nccl_.reset();
    cudaStreamDestroy(stream_);
  }

  Device device() const override { return settings_.device; }
  std::unique_ptr<GpuTicket> issue() override { return std::make_unique<Ticket>(settings_.device); }

  cudaStream_t prepare(const Job& job, GpuTicket& issued) override {
    Gpu::of(settings_.device);
    if (by_nccl(job) && !nccl_) nccl_.emplace(settings_, host_, stream_);
    static_cast<Ticket&>(issued).ready.hold_back(stream_);
    return stream_;
  }

  std::int64_t run(const Job& job, GpuTicket& issued) override {
    if (!by_nccl(job)) {
      run_through_host(job);
      return 0;
    }
    static_cast<Ticket&>(issued).done = nccl_->enqueue(job);
    return ring_traffic(job, settings_.rank, settings_.size);
  }

  void close() override {
    Gpu::of(settings_.device);
    if (nccl_) nccl_->close();
    nccl_.reset();
  }

 private:
  /// NCCL picks its own algorithm, and its links cannot be slowed down.
  bool by_nccl(const Job& job) const {
    return settings_.nccl && !job.link && job.signature.kind != Collective::ring_all_reduce;
  }

  void run_through_host(const Job& job) {
    const auto copy = [&](Bytes to, Bytes from, cudaMemcpyKind kind) {
      if (from.empty()) return;
      check_cuda(cudaMemcpyAsync(to.data(), from.data(), from.size(), kind, stream_),
                 "cudaMemcpyAsync");
      check_cuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
    };
    const bool one_buffer = job.routes.empty() && job.input.size() == job.output.size();
    staging_.resize(job.input.size() + (one_buffer ? 0 : job.output.size()));
    Job staged = job;
    staged.input = Bytes(staging_).first(job.input.size());
    staged.output = Bytes(staging_).last(job.output.size());
    copy(staged.input, job.input, cudaMemcpyDeviceToHost);
    host_.run(staged);
    copy(job.output, staged.output, cudaMemcpyHostToDevice);
  }

  Settings settings_;
  HostAlgorithms& host_;
  cudaStream_t stream_ = nullptr;
  std::optional<Nccl> nccl_;
  std::vector<std::byte> staging_;
};

}  // namespace

std::unique_ptr<GpuLane> GpuLane::open(const Settings& settings, HostAlgorithms& host) {
  return std::make_unique<Lane>(settings, host);
}

}  // namespace shardgrad::detail
