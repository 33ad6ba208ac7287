#include "cuda_sim/machine/streams.h"

#include <algorithm>

#include "cuda_sim/machine/memory.h"
#include "cuda_sim/machine/state.h"

namespace cuda_sim {
namespace {

// Beyond these, a stream catches up by itself, which bounds the memory that lateness holds.
constexpr std::size_t max_queued = 4096;
constexpr std::size_t max_awaiting_free = std::size_t{256} << 20U;

constexpr int idle_polls = 2;
constexpr std::chrono::seconds deadlock_patience(120);

struct Streams {
  Streams() {
    for (int device = 0; device < device_count(); ++device) {
      all.push_back(std::make_shared<Stream>(Stream{.device = device}));
    }
  }
  /// The default streams come first, by device.
  std::vector<StreamPtr> all;
};
std::vector<StreamPtr>& streams() { return immortal<Streams>().all; }

bool faulted() { return state().fault != cudaSuccess; }

bool runs_now(const Stream& stream) {
  switch (state().seed % schedule_count) {
    case 1:
      return stream.ordinal == 1;
    case 2:
      return stream.ordinal != 1;
    case 3:
      return draw() % 8 == 0;
    default:
      return false;
  }
}

void add_default_stream_order(const Stream& stream, Operation& operation) {
  if (!stream.blocking) return;
  for (const StreamPtr& other : streams()) {
    if (other->device == stream.device && other->blocking && !other->queue.empty() &&
        (other->ordinal == 0) != (stream.ordinal == 0)) {
      operation.after.push_back(end_of(other));
    }
  }
}

bool run_next(Stream& stream) {
  Operation& operation = stream.queue.front();
  if (!std::ranges::all_of(operation.after, advance)) return false;
  try {
    if (operation.gate && !faulted() && !operation.gate() && !faulted()) return false;
    if (operation.run && (operation.bookkeeping || !faulted())) operation.run();
  } catch (const Violation& violation) {
    raise_fault(
        violation.status_or(cudaErrorLaunchFailure),
        fmt::format("{} on device {}: {}", operation.name, stream.device, violation.what()));
  }
  stream.queue.pop_front();
  ++stream.finished;
  return true;
}

int free_ordinal(int device) {
  int ordinal = 1;
  const auto has_it = [&](const StreamPtr& stream) {
    return stream->device == device && stream->ordinal == ordinal && !stream->destroyed;
  };
  while (std::ranges::any_of(streams(), has_it)) ++ordinal;
  return ordinal;
}

std::vector<Point> ends_in_seeded_order() {
  std::vector<Point> ends;
  for (const StreamPtr& stream : streams()) {
    ends.push_back(end_of(stream));
    std::swap(ends.back(), ends[draw() % ends.size()]);
  }
  return ends;
}

}  // namespace

cudaStream_t create_stream(int device, bool blocking) {
  std::erase_if(streams(), [](auto& stream) { return stream->destroyed && stream->queue.empty(); });
  streams().push_back(std::make_shared<Stream>(
      Stream{.device = device, .ordinal = free_ordinal(device), .blocking = blocking}));
  return reinterpret_cast<cudaStream_t>(streams().back().get());
}

void destroy_stream(cudaStream_t handle) {
  const StreamPtr stream = find_stream(handle);
  require(stream->ordinal != 0, cudaErrorInvalidResourceHandle, "the default stream is permanent");
  stream->destroyed = true;
}

StreamPtr find_stream(cudaStream_t handle) {
  if (handle == nullptr || handle == cudaStreamLegacy) return streams()[current_device()];
  const auto found =
      std::ranges::find(streams(), reinterpret_cast<Stream*>(handle), &StreamPtr::get);
  require(found != streams().end() && !(*found)->destroyed, "{} is not a live stream",
          fmt::ptr(handle));
  return *found;
}

Point end_of(const StreamPtr& stream) { return {stream, stream->finished + stream->queue.size()}; }

Point enqueue(const StreamPtr& stream, Operation operation) {
  add_default_stream_order(*stream, operation);
  stream->queue.push_back(std::move(operation));
  for (const StreamPtr& other : streams()) {
    if (!other->queue.empty() && runs_now(*other)) advance(end_of(other));
  }
  if (stream->queue.size() > max_queued) advance({stream, stream->finished + 1});
  if (bytes_awaiting_free() > max_awaiting_free) advance_all();
  announce_change();
  return end_of(stream);
}

bool reached(const Point& point) { return !point.stream || point.stream->finished >= point.count; }

bool advance(const Point& point) {
  if (reached(point)) return true;
  Stream& stream = *point.stream;
  // Collectives in different orders can make a stream wait for its own future.
  if (stream.advancing) return false;
  stream.advancing = true;
  while (!reached(point) && run_next(stream)) {
  }
  stream.advancing = false;
  return reached(point);
}

void advance_all() {
  for (const Point& end : ends_in_seeded_order()) advance(end);
}

bool poll(const Point& point, int& polls) {
  if (!reached(point) && (++polls <= idle_polls || !advance(point))) return false;
  polls = 0;
  return true;
}

void block_until(const std::function<bool()>& done) {
  while (!done() && !faulted()) {
    if (!wait_for_change(deadlock_patience) && !done()) {
      raise_fault(cudaErrorLaunchTimeout, "deadlock: a thread waits for ranks that never come");
    }
  }
}

void synchronize(const Point& point) {
  ++state().counters.host_synchronizations;
  block_until([&] { return advance(point); });
}

void synchronize_device(int device) {
  ++state().counters.host_synchronizations;
  for (const Point& end : ends_in_seeded_order()) {
    if (end.stream->device == device) block_until([&] { return advance(end); });
  }
}

std::string take_fault() {
  const Lock lock;
  if (faulted()) advance_all();
  state().fault = cudaSuccess;
  return std::exchange(state().fault_message, {});
}

}  // namespace cuda_sim
