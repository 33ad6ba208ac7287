#include "shardgrad/distributed/comm/communicator.h"

#include <algorithm>

#include "shardgrad/kernels/launch.h"

namespace shardgrad::detail {

using dist::ReduceOp;
using dist::Work;

namespace {

constexpr std::chrono::duration<double> for_ever = std::chrono::years(100);

Bytes bytes_of(Signature& signature) { return std::as_writable_bytes(std::span(&signature, 1)); }

}  // namespace

Communicator::Communicator(std::unique_ptr<Transport> transport, const GroupSettings& settings)
    : transport_(std::move(transport)),
      settings_(settings),
      algorithms_(rank(), size(), [this](Exchange& exchange) { exchange_data(exchange); }) {
  settings_.timeout = std::min(settings_.timeout, for_ever);
}

dist::CommStats Communicator::stats() const {
  dist::CommStats stats = stats_;
  stats.bytes_sent = bytes_sent_;
  return stats;
}

Work Communicator::all_reduce(const Array& data, ReduceOp op, std::string_view label) {
  ++stats_.all_reduces;
  return submit({Collective::all_reduce, data, label, op}, data, data);
}

Work Communicator::all_gather(const Array& whole, const Array& own, std::string_view label) {
  ++stats_.all_gathers;
  return submit({Collective::all_gather, own, label}, own, whole);
}

Work Communicator::reduce_scatter(const Array& own, const Array& whole, ReduceOp op,
                                  std::string_view label) {
  ++stats_.reduce_scatters;
  return submit({Collective::reduce_scatter, whole, label, op}, whole, own);
}

Work Communicator::broadcast(const Array& data, int source, std::string_view label) {
  ++stats_.broadcasts;
  return submit({Collective::broadcast, data, label, {}, source}, data, data);
}

Work Communicator::barrier(std::string_view label) {
  ++stats_.barriers;
  return submit({Collective::barrier, {}, label});
}

void Communicator::leave() {
  submit({Collective::leave, {}, {}}).wait();
  if (lane_) stream_.submit([this] { lane_->close(); }).wait();
}

void Communicator::sum_over_ranks(const Array& array) {
  all_reduce(array, ReduceOp::sum, "sharded state").wait();
}

GpuLane& Communicator::lane_for(Device device) {
  if constexpr (built_with_cuda) {
    if (!lane_)
      lane_ =
          GpuLane::open({device, rank(), size(), settings_.nccl, settings_.timeout}, algorithms_);
  }
  check(lane_->device() == device, "a rank's collectives use one GPU: first {}, and now {}",
        lane_->device(), device);
  return *lane_;
}

Work Communicator::submit(Signature signature, const Array& input, const Array& output) {
  if (size() == 1) {
    if (signature.count > 0 && input.bytes().data() != output.bytes().data())
      kernels::copy(input.flat(), output.flat());
    return {};
  }
  Job job{signature};
  const auto submitted = std::make_shared<Submitted>();
  if (signature.count > 0) {
    job.input = input.bytes();
    job.output = output.bytes();
    submitted->arrays = {input, output};
    if (signature.device == DeviceType::cuda) submitted->ticket = lane_for(input.device()).issue();
  }
  job.signature.number = ++submitted_;
  // The task holds the arrays too, in case the caller drops the handle.
  submitted->done = stream_.submit([this, job, submitted] {
    running_ = job.signature;
    agree();
    if (submitted->ticket) {
      bytes_sent_ += lane_->run(job, *submitted->ticket);
    } else if (job.signature.count > 0) {
      algorithms_.run(job);
    }
  });
  return Work(submitted);
}

Clock::time_point Communicator::deadline() const {
  // A rank that has finished waits as long as the others work, as a launcher would.
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(
                            running_.kind == Collective::leave ? for_ever : settings_.timeout);
}

void Communicator::agree() {
  std::vector<Signature> posted(size(), running_);
  Exchange exchange(size());
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    exchange.sends[peer] = bytes_of(running_);
    exchange.receives[peer] = bytes_of(posted[peer]);
  }
  const std::vector<int> absent = transport_->run(exchange, deadline());
  if (absent.empty() && std::ranges::count(posted, running_) == size()) return;

  std::vector<std::optional<Signature>> by_rank(posted.begin(), posted.end());
  for (const int peer : absent) by_rank[peer].reset();
  check(absent.empty(), "{} did not reach a collective within {} s:{}", name_ranks(absent),
        settings_.timeout.count(), describe_ranks(by_rank));
  fail("the ranks disagree about the next collective:{}", describe_ranks(by_rank));
}

void Communicator::exchange_data(Exchange& exchange) {
  for (const Bytes message : exchange.sends) bytes_sent_ += std::ssize(message);
  const std::vector<int> absent = transport_->run(exchange, deadline());
  if (!absent.empty())
    fail("{} stalled for {} s during {}", name_ranks(absent), settings_.timeout.count(),
         describe(running_));
}

}  // namespace shardgrad::detail
