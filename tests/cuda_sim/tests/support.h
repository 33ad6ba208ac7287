#pragma once

#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "cuda_sim/control.h"

namespace cuda_sim {

using Floats = std::vector<float>;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsNan;

inline void ok(cudaError_t status) { EXPECT_EQ(status, cudaSuccess) << cudaGetErrorName(status); }

/// Device memory whose contents have arrived.
template <class T = float>
class Buffer {
 public:
  explicit Buffer(std::size_t count) : count_(count) { ok(cudaMalloc(&data_, count * sizeof(T))); }
  explicit Buffer(const std::vector<T>& values) : Buffer(values.size()) {
    ok(cudaMemcpy(data_, values.data(), count_ * sizeof(T), cudaMemcpyHostToDevice));
    ok(cudaStreamSynchronize(nullptr));
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  T* get() const { return data_; }
  /// Waits for the default stream only.
  std::vector<T> read() const {
    std::vector<T> values(count_);
    ok(cudaMemcpy(values.data(), data_, count_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  std::size_t count_;
  T* data_ = nullptr;
};

/// A non-blocking stream on the current device.
class TestStream {
 public:
  TestStream() { ok(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking)); }
  TestStream(const TestStream&) = delete;
  TestStream& operator=(const TestStream&) = delete;
  ~TestStream() { cudaStreamDestroy(handle_); }

  operator cudaStream_t() const { return handle_; }

  void wait_for(cudaStream_t other) const {
    cudaEvent_t event = nullptr;
    ok(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    ok(cudaEventRecord(event, other));
    ok(cudaStreamWaitEvent(handle_, event));
    ok(cudaEventDestroy(event));
  }

 private:
  cudaStream_t handle_ = nullptr;
};

/// Under how many schedules `works` returns false or faults.
inline int failing_schedules(const std::function<bool()>& works) {
  int failures = 0;
  for (int seed = 0; seed < schedule_count; ++seed) {
    set_seed(seed);
    const bool worked = works();
    if (!take_fault().empty() || !worked) ++failures;
  }
  set_seed(0);
  return failures;
}

/// The fault that the current device's queued work ends in, or "".
inline std::string fault_after_running() {
  cudaDeviceSynchronize();
  return take_fault();
}

}  // namespace cuda_sim
