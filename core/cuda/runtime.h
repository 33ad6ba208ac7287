#pragma once

#include <cuda_runtime_api.h>

#include "shardgrad/core/check.h"
#include "shardgrad/core/cuda/gpu.h"

namespace shardgrad::detail {

inline void check_cuda(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the program's own CUDA code does not meet it again
  fail("CUDA: {} failed: {} ({})", call, cudaGetErrorString(status), cudaGetErrorName(status));
}

/// A point in a stream of the device that is current when it is made.
class CudaEvent {
 public:
  explicit CudaEvent(cudaStream_t stream, unsigned flags = cudaEventDisableTiming) {
    check_cuda(cudaEventCreateWithFlags(&event_, flags), "cudaEventCreate");
    const cudaError_t status = cudaEventRecord(event_, stream);
    if (status != cudaSuccess) cudaEventDestroy(event_);
    check_cuda(status, "cudaEventRecord");
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  /// A stream that was told to wait for the event still does so after this.
  ~CudaEvent() { cudaEventDestroy(event_); }

  /// Later work on `stream` starts only after this point. The host does not wait.
  void hold_back(cudaStream_t stream) const {
    check_cuda(cudaStreamWaitEvent(stream, event_, cudaEventWaitDefault), "cudaStreamWaitEvent");
  }
  void wait() const { check_cuda(cudaEventSynchronize(event_), "cudaEventSynchronize"); }
  /// Both events must have been made with timing enabled, and must have been reached.
  float milliseconds_since(const CudaEvent& earlier) const {
    float elapsed = 0;
    check_cuda(cudaEventElapsedTime(&elapsed, earlier.event_, event_), "cudaEventElapsedTime");
    return elapsed;
  }
  bool reached() const {
    const cudaError_t status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) check_cuda(status, "cudaEventQuery");
    return status == cudaSuccess;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

/// A vendor's library, opened on first use: linking cuBLASLt alone would cost every process 200 MB,
/// and a program would not start where a library is missing.
class VendorLibrary {
 public:
  /// Uses the program's own copy if it has `probe`; otherwise opens `soname`, from the loader's
  /// path or the toolkit that this was built with.
  VendorLibrary(const char* soname, const char* probe);

  /// Throws if the library or the function is missing.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(find(name));
  }

 private:
  void* find(const char* name) const;

  const char* soname_;
  void* handle_ = nullptr;
};

}  // namespace shardgrad::detail

/// Declares a member, named and typed like the vendor's function, that points to it in `library`.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define SHARDGRAD_VENDOR_FUNCTION(library, name) \
  decltype(&::name) name = (library).function<decltype(::name)>(#name)
// NOLINTEND(bugprone-macro-parentheses)
