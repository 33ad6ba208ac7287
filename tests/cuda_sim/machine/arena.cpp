#include "cuda_sim/machine/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <string_view>

#include "cuda_sim/machine/state.h"

namespace cuda_sim {
namespace {

constexpr std::size_t arena_span = std::size_t{32} << 30U;

struct Arena {
  std::byte* base = nullptr;
  std::size_t size = 0;
  /// A protection key switches access for one thread, without a system call. Without one, mprotect
  /// does it for all, and a stray access goes unseen if another thread is running device work.
  int key = -1;
};

std::array<Arena, max_devices> arenas;
DeviceSet exposed = no_devices;
std::array<struct sigaction, NSIG> previous_actions;

std::string_view explain(int signal, const void* address) {
  if (exposed != no_devices && signal == SIGILL) {
    return "cuda_sim: a kernel made a misaligned access\n";
  }
  if (signal == SIGSEGV && device_of(address) >= 0) {
    return "cuda_sim: device memory was accessed by host code, or by another device\n";
  }
  return exposed != no_devices ? "cuda_sim: crash while a device was running\n" : "";
}

/// Returning repeats the access, which then reaches the previous handler.
void explain_crash(int signal, siginfo_t* info, void* /*context*/) {
  const std::string_view message = explain(signal, info->si_addr);
  [[maybe_unused]] const auto written = write(STDERR_FILENO, message.data(), message.size());
  sigaction(signal, &previous_actions[signal], nullptr);
  if (info->si_code <= 0) raise(signal);
}

bool explain_crashes() {
  struct sigaction action = {};
  action.sa_sigaction = explain_crash;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGILL}) sigaction(signal, &action, &previous_actions[signal]);
  return true;
}

bool reserve(Arena& arena) {
  [[maybe_unused]] static const bool installed = explain_crashes();
  void* base =
      mmap(nullptr, arena_span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) return false;
  madvise(base, arena_span, MADV_HUGEPAGE);
  arena.base = static_cast<std::byte*>(base);
  if (environment_number("CUDA_SIM_NO_PKEYS", 0) == 0) {
    arena.key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  }
  return true;
}

void set_accessible(const Arena& arena, bool accessible) {
  if (arena.key >= 0) {
    pkey_set(arena.key, accessible ? 0 : PKEY_DISABLE_ACCESS);
  } else if (arena.size > 0) {
    mprotect(arena.base, arena.size, accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
  }
}

}  // namespace

void expose(DeviceSet devices) {
  for (int device = 0; device < device_count(); ++device) {
    if (((devices ^ exposed) & only(device)) != 0) {
      set_accessible(arenas[device], (devices & only(device)) != 0);
    }
  }
  exposed = devices;
}

std::byte* grow_arena(int device, std::size_t bytes) {
  expose(no_devices);
  Arena& arena = arenas[device];
  if (arena.base == nullptr && !reserve(arena)) return nullptr;
  if (bytes > arena_span - arena.size) return nullptr;
  std::byte* start = arena.base + arena.size;
  if (arena.key >= 0 && pkey_mprotect(start, bytes, PROT_READ | PROT_WRITE, arena.key) != 0) {
    return nullptr;
  }
  arena.size += bytes;
  return start;
}

int device_of(const void* address) {
  for (int device = 0; device < max_devices; ++device) {
    const auto base = reinterpret_cast<std::uintptr_t>(arenas[device].base);
    if (base != 0 && reinterpret_cast<std::uintptr_t>(address) - base < arena_span) return device;
  }
  return -1;
}

}  // namespace cuda_sim
