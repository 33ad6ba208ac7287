#include "shardgrad/distributed/groups/cuda/nccl.h"

#include <array>

namespace shardgrad::detail {
namespace {

using namespace std::chrono_literals;

struct Api {
  VendorLibrary library{"libnccl.so.2", "ncclGetUniqueId"};
  SHARDGRAD_VENDOR_FUNCTION(library, ncclGetUniqueId);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclCommInitRankConfig);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclCommGetAsyncError);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclCommFinalize);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclCommDestroy);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclCommAbort);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclGetErrorString);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclGetLastError);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclAllReduce);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclAllGather);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclReduceScatter);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclBroadcast);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclGroupStart);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclGroupEnd);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclSend);
  SHARDGRAD_VENDOR_FUNCTION(library, ncclRecv);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

ncclDataType_t nccl_type(DType dtype) {
  constexpr std::array types{ncclUint8,   ncclUint8,    ncclInt32,   ncclInt64,
                             ncclFloat16, ncclBfloat16, ncclFloat32, ncclFloat64};
  return types.at(static_cast<std::size_t>(dtype));
}

ncclRedOp_t nccl_op(dist::ReduceOp op, DType dtype) {
  using enum dist::ReduceOp;
  // A bool must stay 0 or 1: its sum is "any", and its average, rounded down, is "all".
  if (op == max || (op == sum && dtype == boolean)) return ncclMax;
  if (op == min || dtype == boolean) return ncclMin;
  return op == sum ? ncclSum : ncclAvg;
}

std::string explain(ncclResult_t status, ncclComm_t communicator) {
  const char* detail = api().ncclGetLastError(communicator);
  return fmt::format("{} {}", api().ncclGetErrorString(status), detail != nullptr ? detail : "");
}

}  // namespace

Nccl::Nccl(const GpuLane::Settings& settings, HostAlgorithms& host, cudaStream_t stream)
    : settings_(settings), stream_(stream) {
  ncclUniqueId id{};
  if (settings.rank == 0) {
    const ncclResult_t status = api().ncclGetUniqueId(&id);
    if (status != ncclSuccess) fail("NCCL: ncclGetUniqueId failed: {}", explain(status, nullptr));
  }
  host.broadcast(std::as_writable_bytes(std::span(&id, 1)), 0);

  // Only a communicator that does not block can be aborted safely.
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  settle(api().ncclCommInitRankConfig(&communicator_, settings.size, id, settings.rank, &config),
         "connecting the ranks (each needs a card of its own; the threads and mpi back ends can "
         "share one)");
  host.barrier();  // so that no kernel spins while a rank of this process still sets up
  watchdog_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

Nccl::~Nccl() {
  watchdog_ = {};
  if (communicator_ != nullptr) api().ncclCommAbort(communicator_);
}

/// The sends and receives of one group progress together, so their order cannot deadlock.
ncclResult_t Nccl::follow_routes(const Job& job) {
  ncclResult_t status = api().ncclGroupStart();
  const auto fine = [&] { return status == ncclSuccess || status == ncclInProgress; };
  for (int peer = 0; peer < settings_.size; ++peer) {
    const Bytes sent = job.routes[peer].sent.in(job.input);
    const Bytes received = job.routes[peer].received.in(job.output);
    if (fine() && !sent.empty())
      status = api().ncclSend(sent.data(), sent.size(), ncclUint8, peer, communicator_, stream_);
    if (fine() && !received.empty())
      status =
          api().ncclRecv(received.data(), received.size(), ncclUint8, peer, communicator_, stream_);
  }
  const ncclResult_t ended = api().ncclGroupEnd();
  return fine() ? ended : status;
}

ncclResult_t Nccl::call(const Job& job) {
  if (!job.routes.empty()) return follow_routes(job);
  const Signature& signature = job.signature;
  const ncclDataType_t type = nccl_type(signature.dtype);
  const ncclRedOp_t op = nccl_op(signature.op, signature.dtype);
  // Gathers and scatters count one rank's elements.
  const std::size_t count =
      std::min(job.input.size(), job.output.size()) / element_size(signature.dtype);
  const std::byte* input = job.input.data();
  std::byte* output = job.output.data();
  switch (signature.kind) {
    case Collective::all_reduce:
      return api().ncclAllReduce(input, output, count, type, op, communicator_, stream_);
    case Collective::all_gather:
      return api().ncclAllGather(input, output, count, type, communicator_, stream_);
    case Collective::reduce_scatter:
      return api().ncclReduceScatter(input, output, count, type, op, communicator_, stream_);
    default:
      return api().ncclBroadcast(input, output, count, type, signature.source, communicator_,
                                 stream_);
  }
}

std::shared_ptr<const CudaEvent> Nccl::enqueue(const Job& job) {
  const std::scoped_lock lock(mutex_);
  if (!failure_.empty()) throw Error(failure_);
  // The kernel is in the stream only once the call has settled, so the event comes after.
  settle(call(job), describe(job.signature));
  if (in_flight_.empty()) progressed_ = Clock::now();
  in_flight_.push_back({std::make_shared<CudaEvent>(stream_), job.signature});
  return in_flight_.back().done;
}

void Nccl::close() {
  check_cuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");  // the watchdog bounds this
  watchdog_ = {};
  if (!failure_.empty()) throw Error(failure_);
  in_flight_.clear();
  settle(api().ncclCommFinalize(communicator_), "finalising");
  const ncclResult_t status = api().ncclCommDestroy(std::exchange(communicator_, nullptr));
  if (status != ncclSuccess) fail("NCCL: ncclCommDestroy failed: {}", explain(status, nullptr));
}

void Nccl::settle(ncclResult_t status, const std::string& what) {
  const Clock::time_point started = Clock::now();
  // Initialisation may report success and go on in the background all the same.
  if (status == ncclSuccess) status = ncclInProgress;
  while (status == ncclInProgress && Clock::now() - started < settings_.timeout) {
    const ncclResult_t asked = api().ncclCommGetAsyncError(communicator_, &status);
    if (asked != ncclSuccess) status = asked;
    if (status == ncclInProgress) std::this_thread::sleep_for(20us);
  }
  if (status == ncclSuccess) return;
  abort(status == ncclInProgress
            ? fmt::format("NCCL: {} took more than {} s", what, settings_.timeout.count())
            : fmt::format("NCCL: {} failed: {}", what, explain(status, communicator_)));
  throw Error(failure_);
}

void Nccl::watch(const std::stop_token& stop) {
  const auto period = std::min<std::chrono::duration<double>>(500ms, settings_.timeout / 4);
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  while (!stopped.wait_for(lock, stop, period,
                           [&] { return stop.stop_requested() || !failure_.empty(); })) {
    try {
      inspect();
    } catch (const Error& error) {
      abort(error.what());
    }
  }
}

void Nccl::inspect() {
  Gpu::of(settings_.device);
  for (; !in_flight_.empty() && in_flight_.front().done->reached(); in_flight_.pop_front())
    progressed_ = Clock::now();
  ncclResult_t status = ncclSuccess;
  const ncclResult_t asked = api().ncclCommGetAsyncError(communicator_, &status);
  if (asked != ncclSuccess) status = asked;
  if (status != ncclSuccess && status != ncclInProgress)
    fail("NCCL: the communicator failed: {}", explain(status, communicator_));
  if (!in_flight_.empty() && Clock::now() - progressed_ > settings_.timeout) {
    fail("NCCL: {} did not finish within {} s", describe(in_flight_.front().signature),
         settings_.timeout.count());
  }
}

void Nccl::abort(const std::string& reason) {
  failure_ = reason;
  // First, because the abort wakes whoever is waiting to read what the collective left.
  if (!in_flight_.empty()) gpu_.report_failure(reason);
  if (communicator_ != nullptr) api().ncclCommAbort(std::exchange(communicator_, nullptr));
}

}  // namespace shardgrad::detail
