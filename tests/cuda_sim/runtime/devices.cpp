#include <cstdio>

#include "cuda_sim/machine/memory.h"
#include "cuda_sim/machine/streams.h"
#include "cuda_sim/runtime/entry.h"
#include "cuda_sim/runtime/limits.h"

using namespace cuda_sim;

namespace {

cudaDeviceProp properties(int device) {
  require_device(device);
  cudaDeviceProp result = {};
  std::snprintf(result.name, sizeof(result.name), "Simulated %s",
                compute_capability() == 75 ? "T4" : "H100");
  result.major = compute_capability() / 10;
  result.minor = compute_capability() % 10;
  result.totalGlobalMem = capacity();
  result.multiProcessorCount = limits::multiprocessors;
  result.warpSize = 32;
  result.maxThreadsPerBlock = limits::block_threads;
  result.maxThreadsPerMultiProcessor = 2048;
  result.maxBlocksPerMultiProcessor = 32;
  result.maxThreadsDim[0] = limits::block.x;
  result.maxThreadsDim[1] = limits::block.y;
  result.maxThreadsDim[2] = limits::block.z;
  result.maxGridSize[0] = limits::grid.x;
  result.maxGridSize[1] = limits::grid.y;
  result.maxGridSize[2] = limits::grid.z;
  result.sharedMemPerBlock = limits::shared_bytes;
  result.sharedMemPerBlockOptin = limits::shared_bytes_opt_in;
  result.sharedMemPerMultiprocessor = limits::shared_bytes_opt_in + 1024;
  result.regsPerBlock = result.regsPerMultiprocessor = 65536;
  result.l2CacheSize = 50 << 20;
  result.pciBusID = device + 1;
  result.uuid.bytes[0] = static_cast<char>(environment_number("CUDA_SIM_FIRST_DEVICE", 0) + device);
  result.canMapHostMemory = result.unifiedAddressing = result.concurrentKernels = 1;
  result.memoryPoolsSupported = result.streamPrioritiesSupported = 1;
  return result;
}

std::size_t attribute(const cudaDeviceProp& device, cudaDeviceAttr which) {
  const std::initializer_list<std::pair<cudaDeviceAttr, std::size_t>> attributes = {
      {cudaDevAttrComputeCapabilityMajor, device.major},
      {cudaDevAttrComputeCapabilityMinor, device.minor},
      {cudaDevAttrMultiProcessorCount, device.multiProcessorCount},
      {cudaDevAttrWarpSize, device.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, device.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, device.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, device.maxBlocksPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, device.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, device.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, device.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, device.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, device.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.sharedMemPerMultiprocessor},
      {cudaDevAttrL2CacheSize, device.l2CacheSize},
      {cudaDevAttrPciBusId, device.pciBusID},
      {cudaDevAttrCanMapHostMemory, device.canMapHostMemory},
      {cudaDevAttrUnifiedAddressing, device.unifiedAddressing},
      {cudaDevAttrMemoryPoolsSupported, device.memoryPoolsSupported},
      {cudaDevAttrStreamPrioritiesSupported, device.streamPrioritiesSupported}};
  for (const auto& [key, value] : attributes) {
    if (key == which) return value;
  }
  throw Violation(cudaErrorInvalidValue, "the attribute is not simulated");
}

struct ErrorText {
  cudaError_t status;
  const char* name;
  const char* description;
};

ErrorText error_text(cudaError_t status) {
  for (const ErrorText& text : std::initializer_list<ErrorText>{
           {cudaSuccess, "cudaSuccess", "no error"},
           {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
           {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
           {cudaErrorInvalidConfiguration, "cudaErrorInvalidConfiguration",
            "invalid configuration argument"},
           {cudaErrorInvalidDeviceFunction, "cudaErrorInvalidDeviceFunction",
            "invalid device function"},
           {cudaErrorNoDevice, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
           {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
           {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle",
            "invalid resource handle"},
           {cudaErrorNotReady, "cudaErrorNotReady", "device not ready"},
           {cudaErrorIllegalAddress, "cudaErrorIllegalAddress",
            "an illegal memory access was encountered"},
           {cudaErrorLaunchTimeout, "cudaErrorLaunchTimeout",
            "the launch timed out and was terminated"},
           {cudaErrorLaunchFailure, "cudaErrorLaunchFailure", "unspecified launch failure"},
           {cudaErrorNotSupported, "cudaErrorNotSupported", "operation not supported"}}) {
    if (text.status == status) return text;
  }
  return {status, "unrecognized error code", "unrecognized error code"};
}

}  // namespace

// As in the real runtime, a failure leaves the count unwritten.
cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call(__func__, [&] { non_null(count) = device_count(); });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call(__func__, [&] {
    require_device(device);
    current_device() = device;
    state().counters.opened_devices |= 1U << static_cast<unsigned>(device);
  });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call(__func__, [&] { non_null(device) = current_device(); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return runtime_call(__func__, [&] { non_null(prop) = properties(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return runtime_call(
      __func__, [&] { non_null(value) = static_cast<int>(attribute(properties(device), attr)); });
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  return runtime_call(__func__, [&] {
    require_device(device);
    require_device(peer);
    non_null(can_access) = device != peer ? 1 : 0;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call(__func__, [] { synchronize_device(current_device()); });
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return runtime_call(__func__, [&] { non_null(version) = CUDART_VERSION; });
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaPeekAtLastError() {
  const Lock lock;
  return state().fault != cudaSuccess ? state().fault : last_error;
}

cudaError_t cudaGetLastError() {
  const cudaError_t status = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return status;
}

const char* cudaGetErrorName(cudaError_t error) { return error_text(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return error_text(error).description; }
