#pragma once

#include <driver_types.h>
#include <fmt/format.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>

#include "cuda_sim/control.h"

namespace cuda_sim {

/// Held by every entry point. Device work runs under it too, on whichever thread needs the result,
/// so nothing else in the simulator synchronises.
class Lock {
 public:
  Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock();
};

/// Lets go of the lock until another thread announces a change. False if none did in time.
bool wait_for_change(std::chrono::seconds patience);
void announce_change();

/// The one `T`, never destroyed: programs free device memory from static destructors.
template <class T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

std::uint64_t environment_number(const char* name, std::uint64_t fallback);

inline constexpr int max_devices = 8;
int device_count();
int& current_device();
int compute_capability();

struct State {
  Counters counters;
  std::uint64_t seed = environment_number("CUDA_SIM_SEED", 0);
  std::uint64_t draws = 0;
  cudaError_t fault = cudaSuccess;
  std::string fault_message;
};
inline State& state() { return immortal<State>(); }

/// The next number of the sequence that the seed chose.
std::uint64_t draw();

void report(const std::string& message);

/// Reports the first failure of device work, which every later call then returns.
void raise_fault(cudaError_t status, const std::string& message);

/// For a call that waits for the devices and blocks other threads' launches meanwhile. It is a
/// fault while an NCCL kernel waits for one of those launches.
void note_device_wide_call(const char* name);

/// A broken rule. An entry point returns it as a status; in device work it becomes a fault.
struct Violation : std::runtime_error {
  /// Stands for the "invalid argument" status of whichever library was called.
  static constexpr int invalid_argument = -1;

  Violation(int code, const std::string& message) : runtime_error(message), status(code) {}
  template <class Status>
  Status status_or(Status invalid) const {
    return status == invalid_argument ? invalid : static_cast<Status>(status);
  }

  int status;
};

template <class... Args>
void require(bool holds, int status, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) throw Violation(status, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  require(holds, Violation::invalid_argument, format, std::forward<Args>(args)...);
}

template <class T>
T& non_null(T* pointer) {
  require(pointer != nullptr, "a required pointer is null");
  return *pointer;
}

/// The objects behind one kind of opaque handle, so that a stale handle is noticed.
template <class T>
class Handles {
 public:
  template <class Handle>
  static T& create(Handle* handle, T value = {}) {
    auto object = std::make_unique<T>(std::move(value));
    non_null(handle) = reinterpret_cast<Handle>(object.get());
    return *(immortal<Handles>().objects_[*handle] = std::move(object));
  }
  static T& find(const void* handle) {
    const auto found = immortal<Handles>().objects_.find(handle);
    require(found != immortal<Handles>().objects_.end(), "{} is not a live handle", handle);
    return *found->second;
  }
  static void destroy(const void* handle) {
    find(handle);
    immortal<Handles>().objects_.erase(handle);
  }

 private:
  std::unordered_map<const void*, std::unique_ptr<T>> objects_;
};

}  // namespace cuda_sim
