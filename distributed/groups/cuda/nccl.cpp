#include "shardgrad/distributed/groups/cuda/nccl.h"

#include <array>
#include <thread>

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

void Nccl::connect(HostAlgorithms& host) {
  Gpu::of(settings_.device);
  ncclUniqueId id{};
  if (settings_.rank == 0) {
    const DriverLock loading;
    const ncclResult_t made = api().ncclGetUniqueId(&id);
    if (made != ncclSuccess) fail("NCCL: ncclGetUniqueId failed: {}", explain(made, nullptr));
  }
  host.broadcast(std::as_writable_bytes(std::span(&id, 1)), 0);

  // Only a communicator that does not block can be aborted safely.
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const DriverLock allocating;
  settle(api().ncclCommInitRankConfig(&communicator_, settings_.size, id, settings_.rank, &config),
         "connecting the ranks (each needs a card of its own; the threads and mpi back ends can "
         "share one)");
  connected_ = true;
}

/// Sends and receives between ncclGroupStart and ncclGroupEnd progress together, so their order
/// cannot deadlock.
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
  // For a gather or a scatter, NCCL's count is the elements of one rank's part.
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

void Nccl::enqueue(const Job& job) { settle(call(job), describe(job.signature)); }

ncclResult_t Nccl::poll() {
  ncclResult_t found = ncclSuccess;
  const ncclResult_t asked = api().ncclCommGetAsyncError(communicator_, &found);
  return asked != ncclSuccess ? asked : found;
}

void Nccl::settle(ncclResult_t returned, const std::string& what) {
  const Clock::time_point started = Clock::now();
  // Initialisation may report success and go on in the background all the same.
  ncclResult_t latest = returned == ncclSuccess ? poll() : returned;
  for (; latest == ncclInProgress; latest = poll()) {
    check(Clock::now() - started < settings_.timeout, "NCCL: {} took more than {} s", what,
          settings_.timeout.count());
    std::this_thread::sleep_for(20us);
  }
  if (latest != ncclSuccess) fail("NCCL: {} failed: {}", what, explain(latest, communicator_));
}

void Nccl::check_health() {
  const ncclResult_t found = poll();
  if (found != ncclSuccess && found != ncclInProgress)
    fail("NCCL: the communicator failed: {}", explain(found, communicator_));
}

void Nccl::close() {
  Gpu::of(settings_.device);
  const DriverLock freeing;
  settle(api().ncclCommFinalize(communicator_), "finalising");
  const ncclResult_t ended = api().ncclCommDestroy(std::exchange(communicator_, nullptr));
  if (ended != ncclSuccess) fail("NCCL: ncclCommDestroy failed: {}", explain(ended, nullptr));
}

void Nccl::abort() {
  if (communicator_ != nullptr) api().ncclCommAbort(std::exchange(communicator_, nullptr));
}

}  // namespace shardgrad::detail
