#pragma once

#include <cstddef>

#if !defined(__x86_64__) || !defined(__ELF__)
#define CUDA_SIM_UCONTEXT
#endif
#ifdef CUDA_SIM_UCONTEXT
#include <ucontext.h>
#endif

namespace cuda_sim {

/// A stack, and the place where execution on it was suspended.
class Fiber {
 public:
  /// Stands for the stack of whichever thread first switches away from it.
  Fiber() = default;
  /// Has a stack of its own, and starts in `entry`, which must not return.
  explicit Fiber(void (*entry)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  /// Suspends this fiber, which must be the running one, until another switches back to it.
  void switch_to(Fiber& next);

 private:
  static void start();
  void finish_switch();

#ifdef CUDA_SIM_UCONTEXT
  ucontext_t context_ = {};
#else
  void* stack_pointer_ = nullptr;
#endif
  void (*entry_)() = nullptr;
  std::byte* mapping_ = nullptr;
  // What AddressSanitizer needs to follow a switch.
  const void* stack_ = nullptr;
  std::size_t stack_size_ = 0;
  [[maybe_unused]] void* fake_stack_ = nullptr;
};

}  // namespace cuda_sim
