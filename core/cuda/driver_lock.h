#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace shardgrad::detail {

/// Prevents a deadlock in a process whose ranks are threads. Some CUDA calls, such as allocating
/// pinned memory, wait for running kernels and meanwhile block the launches of other threads. But
/// an NCCL kernel runs until its peers have launched theirs. So such a call must never overlap with
/// NCCL's launches.
///
/// Any number of threads can hold the lock for one purpose, but never for both at once.
class [[nodiscard]] DriverLock {
 public:
  enum Purpose : std::uint8_t { device_wide_call, nccl_launch };

  explicit DriverLock(Purpose purpose = device_wide_call) : purpose_(purpose) {
    std::unique_lock lock(mutex);
    released.wait(lock, [&] { return holders[1 - purpose_] == 0; });
    ++holders[purpose_];
  }
  DriverLock(const DriverLock&) = delete;
  DriverLock& operator=(const DriverLock&) = delete;
  ~DriverLock() {
    const std::scoped_lock lock(mutex);
    if (--holders[purpose_] == 0) released.notify_all();
  }

 private:
  static inline std::mutex mutex;
  static inline std::condition_variable released;
  static inline std::array<int, 2> holders{};

  Purpose purpose_;
};

}  // namespace shardgrad::detail
