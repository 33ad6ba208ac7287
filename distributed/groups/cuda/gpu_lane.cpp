#include "shardgrad/distributed/groups/gpu_lane.h"

#include <optional>
#include <vector>

#include "shardgrad/distributed/groups/cuda/nccl_queue.h"

namespace shardgrad::detail {
namespace {

class Ticket final : public GpuTicket {
 public:
  Ticket(std::shared_ptr<RankLaunches> shared, std::shared_ptr<Flight> flight)
      : shared_(std::move(shared)), flight_(std::move(flight)) {}

  Device device() const override { return flight_->nccl.device(); }
  bool finished() const override {
    if (flight_->turn->launched) return flight_->done->reached();
    return !flight_->turn->agreed || shared_->order.has_failed();
  }
  bool hurry(const Event& agreed) override { return shared_->order.hurry(*flight_->turn, agreed); }
  void join() override {
    shared_->order.wait_until_launched(*flight_->turn);
    flight_->done->hold_back(Gpu::of(device()).stream());
    flight_->arrays.clear();
  }

 private:
  std::shared_ptr<RankLaunches> shared_;
  std::shared_ptr<Flight> flight_;
};

class Lane final : public GpuLane {
 public:
  Lane(const Settings& settings, HostAlgorithms& host, Agreement& agreement,
       std::shared_ptr<RankLaunches> shared)
      : settings_(settings), host_(host), agreement_(agreement), shared_(std::move(shared)) {}

  Device device() const override { return settings_.device; }

  Issued issue(const Job& job, const std::vector<Array>& arrays) override {
    // NCCL picks its own algorithm, and its links cannot be slowed down.
    if (settings_.nccl && !job.link && job.signature.kind != Collective::ring_all_reduce)
      return issue_to_nccl(job, arrays);
    const auto ready = std::make_shared<CudaEvent>(Gpu::of(settings_.device).stream());
    return {.run = [this, job, ready] { run_through_host(job, *ready); }};
  }

  void drain() override {
    if (nccl_ != nullptr) shared_->queue->drain();
  }
  void close() override {
    if (nccl_ != nullptr) nccl_->close();
  }

 private:
  Issued issue_to_nccl(const Job& job, const std::vector<Array>& arrays) {
    std::call_once(shared_->started, [&] {
      shared_->queue = std::make_shared<NcclQueue>(shared_->order, settings_.timeout);
    });
    if (nccl_ == nullptr) nccl_ = &shared_->queue->add_communicator(settings_);
    const auto flight = std::make_shared<Flight>(job, arrays, *nccl_);
    const std::shared_ptr<Turn> turn = flight->turn;
    turn->group = agreement_.key();
    turn->launch = [queue = shared_->queue.get(), flight] { queue->launch(flight); };
    // Once connected, the group's thread makes no CUDA call, where it could get stuck behind a
    // kernel that waits for a rank that waits for this thread.
    const auto place = [this, turn] {
      if (!nccl_->connected()) nccl_->connect(host_);
      shared_->order.place(*turn, [&](std::int64_t stamp) { return agreement_.highest(stamp); });
    };
    return {shared_->order.add(turn), place, std::make_unique<Ticket>(shared_, flight)};
  }

  void run_through_host(const Job& job, const CudaEvent& ready) {
    Gpu::of(settings_.device);
    if (!stream_) stream_.emplace(settings_.device);
    cudaStream_t stream = stream_->get();
    const auto copy = [&](Bytes to, Bytes from, cudaMemcpyKind kind) {
      if (from.empty()) return;
      check_cuda(cudaMemcpyAsync(to.data(), from.data(), from.size(), kind, stream),
                 "cudaMemcpyAsync");
      check_cuda(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
    };
    const bool one_buffer = job.routes.empty() && job.input.size() == job.output.size();
    staging_.resize(job.input.size() + (one_buffer ? 0 : job.output.size()));
    Job staged = job;
    staged.input = Bytes(staging_).first(job.input.size());
    staged.output = Bytes(staging_).last(job.output.size());
    // A copy to pageable memory would wait inside the driver, where it can hold up other threads.
    ready.wait();
    job.record(stream, [&] {
      copy(staged.input, job.input, cudaMemcpyDeviceToHost);
      host_.run(staged);
      copy(job.output, staged.output, cudaMemcpyHostToDevice);
    });
  }

  Settings settings_;
  HostAlgorithms& host_;
  Agreement& agreement_;
  std::shared_ptr<RankLaunches> shared_;
  Nccl* nccl_ = nullptr;
  std::optional<PriorityStream> stream_;  // for copies through the host
  std::vector<std::byte> staging_;
};

}  // namespace

std::unique_ptr<GpuLane> GpuLane::open(const Settings& settings, HostAlgorithms& host,
                                       Agreement& agreement, std::shared_ptr<RankLaunches> shared) {
  return std::make_unique<Lane>(settings, host, agreement, std::move(shared));
}

}  // namespace shardgrad::detail
