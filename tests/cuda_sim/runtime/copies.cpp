#include <cstring>
#include <vector>

#include "cuda_sim/machine/memory.h"
#include "cuda_sim/machine/streams.h"
#include "cuda_sim/runtime/entry.h"

using namespace cuda_sim;

namespace {

enum class Place : std::uint8_t { pageable, pinned, device };

Place place_of(const void* pointer) {
  if (device_of(pointer) >= 0) return Place::device;
  const AllocationPtr allocation = find_allocation(pointer);
  return allocation && pointer != allocation->data + allocation->size ? Place::pinned
                                                                      : Place::pageable;
}

struct Copy {
  Copy(void* destination, const void* source, std::size_t size)
      : to(destination), from(source), bytes(size), target(place_of(to)), origin(place_of(from)) {
    require(to != nullptr && from != nullptr, "a pointer is null");
    require(!overlap(to, bytes, from, bytes), "the source and the destination overlap");
    if (target != Place::pageable) footprint.add("the destination", to, bytes);
    if (origin != Place::pageable) footprint.add("the source", from, bytes);
  }

  void check_kind(cudaMemcpyKind kind, int device) const {
    const cudaMemcpyKind actual =
        origin == Place::device
            ? (target == Place::device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost)
            : (target == Place::device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost);
    require(kind == cudaMemcpyDefault || kind == actual, "the kind does not match the pointers");
    // Only a peer copy reaches into a pool that the stream's device has no access to.
    for (const void* pointer : {static_cast<const void*>(to), from}) {
      if (device_of(pointer) >= 0 && find_allocation(pointer)->pooled) {
        Footprint().add_for(device, "pool memory", pointer, bytes);
      }
    }
  }

  void operator()() const {
    footprint.check_live();
    const auto owner = [](const void* pointer) {
      return device_of(pointer) < 0 ? no_devices : only(device_of(pointer));
    };
    expose(owner(to) | owner(from));
    std::memcpy(to, staged.empty() ? from : staged.data(), bytes);
  }

  void* to;
  const void* from;
  std::size_t bytes;
  Place target;
  Place origin;
  Footprint footprint;
  std::vector<std::byte> staged;
};

Point enqueue_copy(const StreamPtr& stream, Copy copy) {
  Counters& counted = state().counters;
  ++counted.copies;
  const auto bytes = static_cast<std::int64_t>(copy.bytes);
  if (copy.target == Place::device) {
    (copy.origin == Place::device ? counted.bytes_on_device : counted.bytes_to_device) += bytes;
  } else if (copy.origin == Place::device) {
    counted.bytes_to_host += bytes;
  }
  // A pageable source is staged before the call returns, but arrives in stream order.
  if (copy.origin == Place::pageable && copy.target == Place::device) {
    const auto* source = static_cast<const std::byte*>(copy.from);
    copy.staged.assign(source, source + bytes);
  }
  return enqueue(stream, {"copy", std::move(copy)});
}

}  // namespace

cudaError_t cudaMemcpy(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind) {
  return runtime_call(__func__, [&] {
    if (count == 0) return;
    const StreamPtr stream = find_stream(nullptr);
    const Copy copy(dst, src, count);
    copy.check_kind(kind, stream->device);
    // A pageable upload waits for earlier work but not for itself, and a device copy for neither.
    const bool to_device = copy.target == Place::device;
    if (to_device && copy.origin == Place::pageable) synchronize(enqueue(stream, {}));
    const Point done = enqueue_copy(stream, copy);
    if (!to_device || copy.origin == Place::pinned) synchronize(done);
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    const StreamPtr target = find_stream(stream);
    if (count == 0) return;
    const Copy copy(dst, src, count);
    copy.check_kind(kind, target->device);
    const Point done = enqueue_copy(target, copy);
    if (copy.target == Place::device) return;
    if (copy.origin != Place::device) {
      synchronize(done);
    } else if (copy.target == Place::pageable) {
      // This may block but need not, so it counts as a wait and still arrives late.
      ++state().counters.host_synchronizations;
    }
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dst_device, const void* src, int src_device,
                                std::size_t count, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    require_device(dst_device);
    require_device(src_device);
    const StreamPtr target = find_stream(stream);
    if (count == 0) return;
    require(device_of(dst) == dst_device && device_of(src) == src_device,
            "a pointer is not on the device that was named");
    enqueue_copy(target, Copy(dst, src, count));
  });
}

cudaError_t cudaMemsetAsync(void* pointer, int value, std::size_t count, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    const StreamPtr target = find_stream(stream);
    if (count == 0) return;
    Footprint footprint;
    footprint.add_for(target->device, "the destination", pointer, count);
    ++state().counters.memsets;
    enqueue(target, {"cudaMemsetAsync", [=, device = target->device] {
                       footprint.check_live();
                       expose(reachable_from(device));
                       std::memset(pointer, value, count);
                     }});
  });
}
