#include "cuda_sim/kernels/fiber.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

#include "cuda_sim/machine/asan.h"

#ifndef CUDA_SIM_UCONTEXT
// Swaps only the registers that a call preserves. swapcontext also swaps the signal mask, which
// costs a system call each time.
extern "C" void cuda_sim_swap_stacks(void** suspended, void* resumed);
asm(R"(
  .pushsection .text
  .p2align 4
  .type cuda_sim_swap_stacks, @function
cuda_sim_swap_stacks:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .size cuda_sim_swap_stacks, . - cuda_sim_swap_stacks
  .popsection
)");
#endif

namespace cuda_sim {
namespace {

constexpr std::size_t guard_bytes = std::size_t{64} << 10U;
constexpr std::size_t stack_bytes = std::size_t{256} << 10U;

[[maybe_unused]] Fiber* leaving = nullptr;
Fiber* entering = nullptr;

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry) {
  void* mapping = mmap(nullptr, guard_bytes + stack_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping, guard_bytes, PROT_NONE) != 0) {
    std::fputs("cuda_sim: cannot map a stack for a kernel's thread\n", stderr);
    std::abort();
  }
  mapping_ = static_cast<std::byte*>(mapping);
  std::byte* stack = mapping_ + guard_bytes;
  stack_ = stack;
  // Stacks that all ended on a page boundary would compete for the same cache sets.
  static std::size_t made = 0;
  stack_size_ = stack_bytes - made++ % 64 * 320;

#ifdef CUDA_SIM_UCONTEXT
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack;
  context_.uc_stack.ss_size = stack_size_;
  makecontext(&context_, start, 0);
#else
  // Six zeroed registers, the address to resume at, and a null return address for `start`.
  void** frame = reinterpret_cast<void**>(stack + stack_size_) - 8;
  frame[6] = reinterpret_cast<void*>(&start);
  stack_pointer_ = static_cast<void*>(frame);
#endif
}

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
  ASAN_UNPOISON_MEMORY_REGION(mapping_, guard_bytes + stack_bytes);
  munmap(mapping_, guard_bytes + stack_bytes);
}

void Fiber::switch_to(Fiber& next) {
  entering = &next;
#ifdef CUDA_SIM_ASAN
  leaving = this;
  __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_size_);
#endif
#ifdef CUDA_SIM_UCONTEXT
  swapcontext(&context_, &next.context_);
#else
  cuda_sim_swap_stacks(&stack_pointer_, next.stack_pointer_);
#endif
  finish_switch();
}

void Fiber::start() {
  entering->finish_switch();
  entering->entry_();
}

void Fiber::finish_switch() {
#ifdef CUDA_SIM_ASAN
  __sanitizer_finish_switch_fiber(fake_stack_, &leaving->stack_, &leaving->stack_size_);
#endif
}

}  // namespace cuda_sim
