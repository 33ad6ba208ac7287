#include "shardgrad/distributed/groups/cuda/nccl_queue.h"

#include <thread>

namespace shardgrad::detail {

PriorityStream::PriorityStream(Device device) {
  Gpu::of(device);
  int lowest = 0;
  int highest = 0;
  check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
             "cudaDeviceGetStreamPriorityRange");
  check_cuda(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
             "cudaStreamCreate");
}

NcclQueue::NcclQueue(LaunchOrder& order, std::chrono::duration<double> timeout)
    : order_(order), timeout_(timeout) {
  served_ = thread_.submit([this] { serve(); });
}

NcclQueue::~NcclQueue() {
  order_.abandon(std::make_exception_ptr(Error("NCCL: the job has ended")));
  try {
    served_.wait();
  } catch (const std::exception&) {
    // The job ends with this error, so the next job in this process must not meet it again.
    for (const auto& flight : in_flight_) flight->gpu.report_failure({});
  }
}

Nccl& NcclQueue::add_communicator(const GpuLane::Settings& settings) {
  const std::scoped_lock lock(mutex_);
  const auto stream = streams_.try_emplace(settings.device.index, settings.device).first;
  return communicators_.emplace_back(settings, stream->second.get());
}

void NcclQueue::launch(const std::shared_ptr<Flight>& flight) {
  Nccl& nccl = flight->nccl;
  Gpu::of(nccl.device());
  flight->ready.hold_back(nccl.stream());
  flight->job.record(nccl.stream(), [&] { nccl.enqueue(flight->job); });
  flight->done.emplace(nccl.stream());
  if (in_flight_.empty()) progressed_ = Clock::now();
  in_flight_.push_back(flight);
}

void NcclQueue::drain() {
  draining_ = true;
  served_.wait();
}

void NcclQueue::serve() {
  constexpr std::chrono::milliseconds period(20);
  try {
    Clock::time_point inspected = Clock::now();
    while (!draining_ || !order_.empty() || !in_flight_.empty()) {
      order_.launch_next(period);
      if (Clock::now() - inspected < period) continue;
      inspect();
      inspected = Clock::now();
    }
    order_.abandon(std::make_exception_ptr(Error("NCCL: the job has ended")));
  } catch (const std::exception& error) {
    // The failure is reported before the abort, which wakes any thread that waits to read a
    // collective's result. That thread's error will add the rank, so the rank is cut off here.
    const std::string_view message = error.what();
    for (const auto& flight : in_flight_)
      flight->gpu.report_failure(std::string(message.substr(0, message.rfind(" (rank "))));
    order_.abandon(std::current_exception());
    abort();
    throw;
  }
}

void NcclQueue::inspect() {
  for (; !in_flight_.empty(); in_flight_.pop_front()) {
    const Flight& first = *in_flight_.front();
    // Until the ranks have agreed, the agreement's timeout applies, whose error names the late
    // rank.
    if (first.turn->agreed && !first.done->reached()) break;
    progressed_ = Clock::now();
    if (!first.turn->agreed) return;
  }
  if (in_flight_.empty()) return;
  in_flight_.front()->nccl.check_health();
  check(Clock::now() - progressed_ <= timeout_, "NCCL: {} did not finish within {} s",
        describe(in_flight_.front()->job.signature), timeout_.count());
}

void NcclQueue::abort() {
  // An abort waits for the communicator's kernels, which may be queued behind another's.
  const std::scoped_lock lock(mutex_);
  std::vector<std::jthread> threads;
  for (Nccl& nccl : communicators_) {
    if (nccl.connected()) threads.emplace_back([&nccl] { nccl.abort(); });
  }
}

}  // namespace shardgrad::detail
