#include <algorithm>

#include "cuda_sim/nccl/communicator.h"

namespace cuda_sim::nccl {
namespace {

/// By rank, the error that its next call reports as it hangs.
struct InjectedHangs : std::map<int, ncclResult_t> {};

struct HeldRank {
  int rank = -1;
};

void check_buffers(Call& call) {
  const Communicator& communicator = *call.communicator;
  const std::size_t part = call.count * size_of(call.type);
  if (part == 0) return;
  const std::size_t whole = part * communicator.size();
  std::size_t input_bytes = call.kind == Kind::reduce_scatter ? whole : part;
  std::size_t output_bytes = call.kind == Kind::all_gather ? whole : part;
  const bool listens = call.kind == Kind::broadcast && call.other != communicator.rank;
  if (call.kind == Kind::receive || listens) input_bytes = 0;
  if (call.kind == Kind::send) output_bytes = 0;

  const auto add = [&](const char* name, const void* buffer, std::size_t bytes) {
    if (bytes == 0) return;
    call.footprint.add_for(communicator.device, name, buffer, bytes);
    require(is_aligned(buffer, size_of(call.type)), "{} is misaligned", name);
  };
  add("the send buffer", call.input, input_bytes);
  add("the receive buffer", call.output, output_bytes);

  if (!overlap(call.input, input_bytes, call.output, output_bytes)) return;
  const std::size_t own_part = part * communicator.rank;
  const auto* input = static_cast<const std::byte*>(call.input);
  const auto* output = static_cast<const std::byte*>(call.output);
  require(input + (call.kind == Kind::reduce_scatter ? own_part : 0) ==
              output + (call.kind == Kind::all_gather ? own_part : 0),
          "the buffers overlap, but not as an in-place call requires");
}

std::string describe(const Call& call) {
  return fmt::format("rank {} calls {} (count {}, type {}, reduction {}, root or peer {})",
                     call.communicator->rank, call.name, call.count, static_cast<int>(call.type),
                     static_cast<int>(call.reduction), call.other);
}

bool matches(const Call& a, const Call& b) {
  return a.count == b.count && a.type == b.type &&
         (a.is_transfer() ||
          (a.kind == b.kind && a.reduction == b.reduction && a.other == b.other));
}

std::shared_ptr<Meeting> join(const Call& call) {
  Communicator& communicator = *call.communicator;
  const int rank = communicator.rank;
  const Channel channel = call.kind == Kind::send      ? Channel(rank, call.other)
                          : call.kind == Kind::receive ? Channel(call.other, rank)
                                                       : Channel(-1, -1);
  const int place = !call.is_transfer() ? rank : call.kind == Kind::send ? 0 : 1;
  const std::pair key(channel, communicator.issued[{channel, place}]++);
  auto& incomplete = communicator.clique->incomplete;
  const auto meeting = incomplete.try_emplace(key, std::make_shared<Meeting>()).first->second;
  meeting->calls.resize(call.is_transfer() ? 2 : communicator.size());
  for (const std::optional<Call>& other : meeting->calls) {
    if (other && !matches(*other, call)) {
      raise_fault(cudaErrorLaunchFailure,
                  fmt::format("mismatched calls: {}, but {}", describe(*other), describe(call)));
    }
  }
  meeting->calls[place] = call;
  if (std::ranges::none_of(meeting->calls, std::logical_not())) incomplete.erase(key);

  if (const auto injected = immortal<InjectedHangs>().extract(rank)) {
    meeting->stuck = true;
    communicator.error_when_polled = injected.mapped();
  }
  return meeting;
}

/// The first stream to find that all have arrived moves everyone's data.
bool try_to_finish(Meeting& meeting) {
  if (meeting.done) return true;
  if (meeting.stuck) return false;
  for (const std::optional<Call>& call : meeting.calls) {
    if (!call || call->communicator->aborted || !advance(call->arrival)) return false;
  }
  if (meeting.done || state().fault != cudaSuccess) return true;
  DeviceSet devices = no_devices;
  for (const std::optional<Call>& call : meeting.calls) {
    call->footprint.check_live();
    devices |= reachable_from(call->communicator->device);
  }
  expose(devices);
  exchange(meeting);
  return meeting.done = true;
}

/// All of a group's calls arrive before any waits, so that they progress together.
void launch(Communicator& communicator, std::vector<Call> calls) {
  for (Call& call : calls) {
    check_stream_order(communicator, call.stream);
    call.arrival = enqueue(call.stream, {.after = {communicator.last_call}});
  }
  std::vector<std::shared_ptr<Meeting>> meetings;
  for (const Call& call : calls) {
    auto gate = [&communicator, meeting = meetings.emplace_back(join(call))] {
      return communicator.aborted || try_to_finish(*meeting);
    };
    communicator.last_call = enqueue(call.stream, {.name = call.name, .gate = std::move(gate)});
  }
  note_launch(communicator, meetings);
}

ncclResult_t end_group() {
  Group ended = std::exchange(group(), {});
  if (ended.error != ncclSuccess) return ended.error;
  require(ended.calls.empty() || ended.initializing.empty(), ncclInvalidUsage,
          "a group mixes initialisation and communication");

  std::map<Communicator*, std::vector<Call>> batches;
  for (Call& call : ended.calls) batches[call.communicator].push_back(std::move(call));
  ncclResult_t status = ncclSuccess;
  for (auto& [communicator, calls] : batches) {
    // A non-blocking call may return before its work is on the stream. The first one always does.
    const bool first = !std::exchange(communicator->connected, true);
    const auto held = [rank = communicator->rank] { return immortal<HeldRank>().rank == rank; };
    if (communicator->blocking || (!first && !held() && draw() % 2 == 0)) {
      launch(*communicator, std::move(calls));
      continue;
    }
    communicator->pending = [owner = communicator, later = std::move(calls), held] {
      if (held()) return ncclInProgress;
      launch(*owner, later);
      return ncclSuccess;
    };
    status = ncclInProgress;
  }
  for (Communicator* communicator : ended.initializing) {
    if (const ncclResult_t result = settle(*communicator); result != ncclSuccess) status = result;
  }
  return status;
}

ncclResult_t submit(Call call, ncclComm_t handle, cudaStream_t stream) {
  return library_call(call.name, [&] {
    if (state().fault != cudaSuccess) return ncclUnhandledCudaError;
    Communicator& communicator = find_ready(handle);
    require(!communicator.finalized, ncclInvalidUsage, "the communicator was finalized");
    require(call.reduction < ncclNumOps, "the reduction is unknown");
    require(call.other >= 0 && call.other < communicator.size(), "there is no rank {}", call.other);
    require(!call.is_transfer() || call.other != communicator.rank || group().depth > 0,
            ncclInvalidUsage, "a transfer to oneself must be in a group with its other half");
    call.communicator = &communicator;
    call.stream = find_stream(stream);
    require(call.stream->device == communicator.device, ncclUnhandledCudaError,
            "the stream is on device {}, but the communicator is on device {}", call.stream->device,
            communicator.device);
    check_buffers(call);
    ++state().counters.nccl_calls;
    group().calls.push_back(std::move(call));
    return group().depth > 0 ? ncclSuccess : end_group();
  });
}

}  // namespace
}  // namespace cuda_sim::nccl

using namespace cuda_sim;
using namespace cuda_sim::nccl;

void cuda_sim::hang_next_collective(int rank) {
  const Lock lock;
  immortal<InjectedHangs>()[rank] = ncclSuccess;
}

void cuda_sim::fail_next_collective(int rank) {
  const Lock lock;
  immortal<InjectedHangs>()[rank] = ncclRemoteError;
}

void cuda_sim::hold_launches(int rank) {
  const Lock lock;
  immortal<HeldRank>().rank = rank;
}

ncclResult_t ncclGroupStart() {
  ++group().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return library_call(__func__, [] {
    require(group().depth > 0, ncclInvalidUsage, "no group was started");
    return --group().depth > 0 ? ncclSuccess : end_group();
  });
}

ncclResult_t ncclAllReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t handle, cudaStream_t stream) {
  return submit({__func__, Kind::all_reduce, input, output, count, type, reduction}, handle,
                stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t reduction, ncclComm_t handle,
                               cudaStream_t stream) {
  return submit({__func__, Kind::reduce_scatter, input, output, count, type, reduction}, handle,
                stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return submit({__func__, Kind::all_gather, input, output, count, type}, handle, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  return submit({__func__, Kind::broadcast, input, output, count, type, ncclSum, root}, handle,
                stream);
}

ncclResult_t ncclSend(const void* input, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return submit({__func__, Kind::send, input, nullptr, count, type, ncclSum, peer}, handle, stream);
}

ncclResult_t ncclRecv(void* output, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return submit({__func__, Kind::receive, nullptr, output, count, type, ncclSum, peer}, handle,
                stream);
}
