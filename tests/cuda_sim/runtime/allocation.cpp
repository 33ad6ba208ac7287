#include <array>
#include <span>

#include "cuda_sim/machine/memory.h"
#include "cuda_sim/machine/streams.h"
#include "cuda_sim/runtime/entry.h"

using namespace cuda_sim;

namespace {

/// A pool keeps nothing in reserve here, so its threshold is only remembered.
struct Pool {
  std::uint64_t release_threshold = 0;
};
std::array<Pool, max_devices> pools;

int device_of_pool(cudaMemPool_t pool) {
  for (int device = 0; device < device_count(); ++device) {
    if (reinterpret_cast<Pool*>(pool) == &pools[device]) return device;
  }
  throw Violation(cudaErrorInvalidValue, "not a memory pool");
}

cudaError_t allocate_now(void** pointer, int device, std::size_t size) {
  non_null(pointer) = nullptr;
  if (size == 0) return cudaSuccess;
  const AllocationPtr allocation = allocate(device, size, false);
  if (!allocation) return cudaErrorMemoryAllocation;
  begin_life(*allocation);
  *pointer = allocation->data;
  return cudaSuccess;
}

AllocationPtr start_freeing(const void* pointer, bool pinned) {
  AllocationPtr allocation = find_allocation(pointer);
  require(allocation && allocation->data == pointer &&
              (allocation->device == Allocation::host) == pinned,
          "{} is not the start of a {} allocation", pointer, pinned ? "pinned" : "device");
  require(!allocation->free_requested, "{} is freed twice", pointer);
  request_free(*allocation);
  return allocation;
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, std::size_t size) {
  return runtime_call(__func__, [&] {
    note_device_wide_call("cudaMalloc");
    return allocate_now(pointer, current_device(), size);
  });
}

cudaError_t cudaFree(void* pointer) {
  return runtime_call(__func__, [&] {
    if (pointer == nullptr) return;
    note_device_wide_call("cudaFree");
    const AllocationPtr allocation = start_freeing(pointer, false);
    // For memory from a pool, the caller vouches that all work on it is done.
    if (!allocation->pooled) synchronize_device(allocation->device);
    end_life(allocation);
  });
}

cudaError_t cudaMallocAsync(void** pointer, std::size_t size, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    const StreamPtr target = find_stream(stream);
    non_null(pointer) = nullptr;
    if (size == 0) return cudaSuccess;
    const AllocationPtr allocation = allocate(target->device, size, true);
    if (!allocation) return cudaErrorMemoryAllocation;
    enqueue(target, {.name = "cudaMallocAsync",
                     .run = [allocation] { begin_life(*allocation); },
                     .bookkeeping = true});
    *pointer = allocation->data;
    return cudaSuccess;
  });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    const StreamPtr target = find_stream(stream);
    if (pointer == nullptr) return;
    enqueue(target, {.name = "cudaFreeAsync",
                     .run = [allocation = start_freeing(pointer, false)] { end_life(allocation); },
                     .bookkeeping = true});
  });
}

cudaError_t cudaHostAlloc(void** pointer, std::size_t size, unsigned flags) {
  return runtime_call(__func__, [&] {
    constexpr unsigned known =
        cudaHostAllocPortable | cudaHostAllocMapped | cudaHostAllocWriteCombined;
    require((flags & ~known) == 0, "unknown flags");
    note_device_wide_call("cudaHostAlloc");
    return allocate_now(pointer, Allocation::host, size);
  });
}

cudaError_t cudaFreeHost(void* pointer) {
  return runtime_call(__func__, [&] {
    if (pointer == nullptr) return;
    note_device_wide_call("cudaFreeHost");
    const AllocationPtr allocation = start_freeing(pointer, true);
    advance_all();
    synchronize_device(current_device());
    end_life(allocation);
  });
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags) {
  return runtime_call(__func__, [&] {
    require(flags == 0, "the flags must be 0");
    require(Footprint().add("the pointer", on_host, 1).device == Allocation::host,
            "the pointer is not in pinned memory");
    non_null(on_device) = on_host;
  });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return runtime_call(__func__, [&] {
    non_null(free) = capacity() - usage(current_device()).total;
    non_null(total) = capacity();
  });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  return runtime_call(__func__, [&] {
    require_device(device);
    non_null(pool) = reinterpret_cast<cudaMemPool_t>(&pools[device]);
  });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attr, void* value) {
  return runtime_call(__func__, [&] {
    const int device = device_of_pool(pool);
    switch (attr) {
      case cudaMemPoolReuseFollowEventDependencies:
      case cudaMemPoolReuseAllowOpportunistic:
      case cudaMemPoolReuseAllowInternalDependencies:
        non_null(static_cast<int*>(value));
        break;
      case cudaMemPoolAttrReleaseThreshold:
        pools[device].release_threshold = non_null(static_cast<std::uint64_t*>(value));
        break;
      case cudaMemPoolAttrReservedMemHigh:
      case cudaMemPoolAttrUsedMemHigh:
        require(non_null(static_cast<std::uint64_t*>(value)) == 0, "a peak can only be reset");
        usage(device).pooled_peak = usage(device).pooled;
        break;
      default:
        require(false, "the attribute cannot be set");
    }
  });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attr, void* value) {
  return runtime_call(__func__, [&] {
    const int device = device_of_pool(pool);
    auto* result = static_cast<std::uint64_t*>(value);
    switch (attr) {
      case cudaMemPoolAttrReleaseThreshold:
        non_null(result) = pools[device].release_threshold;
        break;
      case cudaMemPoolAttrReservedMemCurrent:
      case cudaMemPoolAttrUsedMemCurrent:
        non_null(result) = usage(device).pooled;
        break;
      case cudaMemPoolAttrReservedMemHigh:
      case cudaMemPoolAttrUsedMemHigh:
        non_null(result) = usage(device).pooled_peak;
        break;
      default:
        require(false, "the attribute is not simulated");
    }
  });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, std::size_t /*keep*/) {
  return runtime_call(__func__, [&] { device_of_pool(pool); });
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* list,
                                 std::size_t count) {
  return runtime_call(__func__, [&] {
    note_device_wide_call("cudaMemPoolSetAccess");
    const int owner = device_of_pool(pool);
    for (const cudaMemAccessDesc& access : std::span(&non_null(list), count)) {
      require(access.location.type == cudaMemLocationTypeDevice, "the location must be a device");
      require_device(access.location.id);
      if (access.flags == cudaMemAccessFlagsProtReadWrite) {
        usage(owner).pool_peers |= only(access.location.id);
      } else {
        require(access.flags == cudaMemAccessFlagsProtNone && access.location.id != owner,
                "access is all or nothing, and the pool's own device keeps it");
        usage(owner).pool_peers &= ~only(access.location.id);
      }
    }
  });
}
