#include "shardgrad/kernels/threads.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <atomic>
#include <exception>
#include <vector>

#include "shardgrad/core/check.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad {

int get_num_threads() { return omp_get_max_threads(); }

void set_num_threads(int threads) {
  detail::check(threads >= 1 && threads <= 1024, "set_num_threads: expected 1 to 1024, got {}",
                threads);
  omp_set_num_threads(threads);
}

std::string cpu_capability() {
  using kernels::cpu::Isa;
  if (kernels::cpu::isa() == Isa::avx512) return "avx512";
  return kernels::cpu::isa() == Isa::avx2 ? "avx2" : "baseline";
}

namespace kernels::cpu {

Isa detect_isa() {
#ifdef __x86_64__
  // Each of oneDNN's levels includes the bits of those below it.
  const auto has = [](unsigned level) { return (dnnl_get_effective_cpu_isa() & level) == level; };
  if (has(dnnl_cpu_isa_avx512_core)) return Isa::avx512;
  if (has(dnnl_cpu_isa_avx2)) return Isa::avx2;
#endif
  return Isa::baseline;
}

int available_threads() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

void for_each_task(std::int64_t count, const std::function<void(std::int64_t)>& body) {
  const std::int64_t shares = std::min<std::int64_t>(available_threads(), count);
  if (shares <= 1) {
    for (std::int64_t task = 0; task < count; ++task) body(task);
    return;
  }
  struct alignas(64) Share {
    std::atomic<std::int64_t> next;
  };
  std::vector<Share> left(shares);
  for (std::int64_t share = 0; share < shares; ++share) left[share].next = count * share / shares;
  std::exception_ptr failure;
#pragma omp parallel
  try {
    for (std::int64_t turn = 0; turn < shares && omp_get_thread_num() < shares; ++turn) {
      const std::int64_t share = (omp_get_thread_num() + turn) % shares;
      std::atomic<std::int64_t>& next = left[share].next;
      const std::int64_t end = count * (share + 1) / shares;
      if (next >= end) continue;  // a read is cheaper than a write to a shared cache line
      for (std::int64_t task = next++; task < end; task = next++) body(task);
    }
  } catch (...) {
#pragma omp critical
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kernels::cpu
}  // namespace shardgrad
