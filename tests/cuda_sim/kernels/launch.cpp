#include "cuda_sim/kernels/launch.h"

#include <dlfcn.h>

#include <cstring>
#include <map>

#include "cuda_sim/kernels/grid.h"
#include "cuda_sim/machine/asan.h"
#include "cuda_sim/machine/memory.h"
#include "cuda_sim/machine/streams.h"
#include "cuda_sim/runtime/entry.h"
#include "cuda_sim/runtime/limits.h"

namespace cuda_sim {
namespace {

/// What cudaFuncSetAttribute has allowed, by kernel and device.
struct SharedLimits : std::map<std::pair<const void*, int>, std::size_t> {};

std::string locate(const void* kernel) {
  Dl_info info = {};
  if (dladdr(kernel, &info) == 0) return "an unknown kernel";
  return fmt::format("to name the kernel: addr2line -Cfe {} {:#x}", info.dli_fname,
                     static_cast<const char*>(kernel) - static_cast<const char*>(info.dli_fbase));
}

void check_size(const char* name, dim3 size, dim3 limit) {
  require(size.x > 0 && size.y > 0 && size.z > 0 && size.x <= limit.x && size.y <= limit.y &&
              size.z <= limit.z,
          cudaErrorInvalidConfiguration, "a {} of {} x {} x {} is outside the limits", name, size.x,
          size.y, size.z);
}

void check_limits(const cudaLaunchConfig_t& config, const KernelCall& call) {
  check_size("grid", config.gridDim, limits::grid);
  check_size("block", config.blockDim, limits::block);
  const unsigned threads = config.blockDim.x * config.blockDim.y * config.blockDim.z;
  require(threads <= limits::block_threads, cudaErrorInvalidConfiguration,
          "a block of {} threads is outside the limits", threads);
  require(config.numAttrs == 0, cudaErrorNotSupported, "launch attributes are not simulated");
  require(call.parameter_bytes <= limits::parameter_bytes, "{} bytes of parameters are too many",
          call.parameter_bytes);
  const auto& allowed = immortal<SharedLimits>();
  const auto raised = allowed.find({call.kernel, current_device()});
  const std::size_t limit = raised == allowed.end() ? limits::shared_bytes : raised->second;
  require(config.dynamicSmemBytes <= limit,
          "{} bytes of shared memory exceed the kernel's limit of {} on this device",
          config.dynamicSmemBytes, limit);
}

/// Any word of an argument may be a pointer. Mistaking one only checks more guards.
void check_guards_near(const KernelCall& call, DeviceSet reachable) {
  for (const std::span<const std::byte> argument : call.arguments) {
    for (std::size_t offset = 0; offset < argument.size(); offset += sizeof(void*)) {
      const void* word = nullptr;
      std::memcpy(static_cast<void*>(&word), &argument[offset], sizeof(word));
      const int device = device_of(word);
      if (device < 0 || (reachable & only(device)) == 0) continue;
      if (const AllocationPtr allocation = find_allocation(word)) check_guards(*allocation);
    }
  }
}

void run_threads(const cudaLaunchConfig_t& config, const KernelCall& call) {
  constexpr std::size_t guard_bytes = 1024;
  const std::size_t shared_bytes = config.dynamicSmemBytes;
  std::vector<std::byte> shared(shared_bytes + guard_bytes, std::byte{nan_byte});
  const auto guard = std::span(shared).last(guard_bytes);
  ASAN_POISON_MEMORY_REGION(guard.data(), guard.size());
  const std::string failure =
      run_grid(config.gridDim, config.blockDim, std::span(shared).first(shared_bytes), draw,
               call.run_thread);
  require(failure.empty(), cudaErrorLaunchFailure, "{}", failure);
  require(!repair(guard), cudaErrorIllegalAddress,
          "out-of-bounds write after {} bytes of dynamic shared memory", shared_bytes);
}

void run(const cudaLaunchConfig_t& config, const KernelCall& call, const Footprint& footprint,
         int device) {
  try {
    footprint.check_live();
    expose(reachable_from(device));
    run_threads(config, call);
    check_guards_near(call, reachable_from(device));
  } catch (const Violation& violation) {
    throw Violation(violation.status,
                    fmt::format("{} ({})", violation.what(), locate(call.kernel)));
  }
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t* config, KernelCall call) {
  return runtime_call("cudaLaunchKernelEx", [&] {
    check_limits(non_null(config), call);
    const StreamPtr stream = find_stream(config->stream);
    const int device = current_device();
    require(stream->device == device, cudaErrorInvalidResourceHandle,
            "the stream is on device {}, but device {} is current", stream->device, device);
    Footprint footprint;
    for (const void* pointer : call.pointers) {
      if (pointer != nullptr) footprint.add_for(device, "a pointer argument", pointer, 0);
    }
    ++state().counters.kernel_launches;
    enqueue(stream,
            {"kernel", [config = *config, call = std::move(call), footprint = std::move(footprint),
                        device] { run(config, call, footprint, device); }});
  });
}

}  // namespace cuda_sim

using namespace cuda_sim;

cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute attr, int value) {
  return runtime_call(__func__, [&] {
    require(func != nullptr, cudaErrorInvalidDeviceFunction, "the kernel is null");
    if (attr == cudaFuncAttributePreferredSharedMemoryCarveout) {
      require(value >= -1 && value <= 100, "{} is not a percentage", value);
      return;
    }
    require(attr == cudaFuncAttributeMaxDynamicSharedMemorySize, "the attribute is not simulated");
    require(value >= 0 && value <= limits::shared_bytes_opt_in,
            "the device does not have {} bytes of shared memory", value);
    immortal<SharedLimits>()[{func, current_device()}] = value;
  });
}
