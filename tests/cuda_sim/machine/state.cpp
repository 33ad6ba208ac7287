#include "cuda_sim/machine/state.h"

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "cuda_sim/machine/arena.h"

namespace cuda_sim {
namespace {

struct Monitor {
  std::mutex mutex;
  std::condition_variable_any changed;
};

}  // namespace

Lock::Lock() { immortal<Monitor>().mutex.lock(); }

Lock::~Lock() {
  expose(no_devices);
  immortal<Monitor>().mutex.unlock();
}

bool wait_for_change(std::chrono::seconds patience) {
  auto& monitor = immortal<Monitor>();
  expose(no_devices);
  return monitor.changed.wait_for(monitor.mutex, patience) == std::cv_status::no_timeout;
}

void announce_change() { immortal<Monitor>().changed.notify_all(); }

std::uint64_t environment_number(const char* name, std::uint64_t fallback) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return fallback;
  char* end = nullptr;
  const std::uint64_t number = std::strtoull(text, &end, 10);
  if (*end == '\0') return number;
  const std::size_t unit = std::string_view("KMG").find(*end);
  if (end == text || unit == std::string_view::npos || end[1] != '\0') {
    report(fmt::format("{} must be a number, not '{}'", name, text));
    std::abort();
  }
  return number << (10 * (unit + 1));
}

int device_count() {
  static const auto count = static_cast<int>(
      std::min<std::uint64_t>(environment_number("CUDA_SIM_DEVICES", 2), max_devices));
  return count;
}

int compute_capability() {
  static const auto capability = static_cast<int>(environment_number("CUDA_SIM_CAPABILITY", 90));
  return capability;
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

std::uint64_t draw() {
  // SplitMix64, which needs no warming up after a small seed.
  std::uint64_t bits = (state().seed << 32U) + ++state().draws * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

void report(const std::string& message) { std::fprintf(stderr, "cuda_sim: %s\n", message.c_str()); }

void raise_fault(cudaError_t status, const std::string& message) {
  if (state().fault != cudaSuccess) return;
  state().fault = status;
  state().fault_message = message;
  report(fmt::format("fault (seed {}): {}", state().seed, message));
  announce_change();
}

Counters counters() {
  const Lock lock;
  return state().counters;
}

void reset_counters() {
  const Lock lock;
  state().counters = {};
}

void set_seed(std::uint64_t seed) {
  const Lock lock;
  state().seed = seed;
  state().draws = 0;
}

}  // namespace cuda_sim
