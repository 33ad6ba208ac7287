#pragma once

#include <cuda_runtime_api.h>

#include <type_traits>

#include "cuda_sim/machine/state.h"

namespace cuda_sim {

inline thread_local cudaError_t last_error = cudaSuccess;

inline void require_device(int device) {
  require(device >= 0 && device < device_count(), cudaErrorInvalidDevice, "there is no device {}",
          device);
}

/// Runs the body of a runtime call, which may return a status or throw a Violation.
template <class Body>
cudaError_t runtime_call(const char* name, const Body& body) {
  if (device_count() == 0) return last_error = cudaErrorNoDevice;
  const Lock lock;
  cudaError_t status = cudaSuccess;
  try {
    if (state().fault != cudaSuccess) return state().fault;
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
    } else {
      status = body();
    }
  } catch (const Violation& violation) {
    report(fmt::format("{}: {}", name, violation.what()));
    status = violation.status_or(cudaErrorInvalidValue);
  }
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
  return state().fault != cudaSuccess ? state().fault : status;
}

}  // namespace cuda_sim
