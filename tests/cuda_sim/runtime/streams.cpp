#include <chrono>

#include "cuda_sim/machine/streams.h"

#include "cuda_sim/runtime/entry.h"

using namespace cuda_sim;

namespace {

struct Event {
  int device = 0;
  /// The latest record. One that never happened counts as reached.
  Point point;
  int polls = 0;
  bool timed = false;
  std::chrono::steady_clock::time_point recorded_at;
};
using Events = Handles<Event>;

cudaError_t query(const Point& point, int& polls) {
  return poll(point, polls) ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return runtime_call(__func__, [&] {
    require(flags == cudaStreamDefault || flags == cudaStreamNonBlocking, "unknown flags");
    non_null(stream) = create_stream(current_device(), flags == cudaStreamDefault);
  });
}

// A priority is only a hint, so no schedule may rely on it.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call(__func__, [&] {
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = -5;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call(__func__, [&] { destroy_stream(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call(__func__, [&] { synchronize(enqueue(find_stream(stream), {})); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    const StreamPtr queried = find_stream(stream);
    return query(end_of(queried), queried->polls);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return runtime_call(__func__, [&] {
    require(flags == cudaEventWaitDefault, "unknown flags");
    enqueue(find_stream(stream), {.after = {Events::find(event).point}});
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return runtime_call(__func__, [&] {
    require((flags & ~(cudaEventBlockingSync | cudaEventDisableTiming)) == 0, "unknown flags");
    Events::create(event,
                   {.device = current_device(), .timed = (flags & cudaEventDisableTiming) == 0});
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    Event& recorded = Events::find(event);
    const StreamPtr target = find_stream(stream);
    require(recorded.device == target->device, cudaErrorInvalidResourceHandle,
            "the event is on device {}, but the stream is on device {}", recorded.device,
            target->device);
    recorded.point = enqueue(target, {});
    recorded.polls = 0;
    recorded.recorded_at = std::chrono::steady_clock::now();
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call(__func__, [&] {
    Event& queried = Events::find(event);
    return query(queried.point, queried.polls);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call(__func__, [&] {
    // A copy, since another thread may record or destroy the event during the wait.
    const Point point = Events::find(event).point;
    synchronize(point);
  });
}

/// Simulated work takes no time of its own, so this is the time between the two records.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call(__func__, [&] {
    const Event& first = Events::find(start);
    const Event& second = Events::find(end);
    require(first.timed && second.timed && first.device == second.device,
            cudaErrorInvalidResourceHandle, "both events need timing, and one device");
    *milliseconds =
        std::chrono::duration<float, std::milli>(second.recorded_at - first.recorded_at).count();
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call(__func__, [&] { Events::destroy(event); });
}
