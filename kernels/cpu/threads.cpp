#include "shardgrad/kernels/threads.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <exception>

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

void split_among_threads(std::int64_t count,
                         const std::function<void(std::int64_t, std::int64_t)>& body) {
  if (available_threads() == 1) {
    body(0, count);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel
  {
    const std::int64_t threads = omp_get_num_threads();
    const std::int64_t begin = count * omp_get_thread_num() / threads;
    const std::int64_t end = count * (omp_get_thread_num() + 1) / threads;
    try {
      if (begin < end) body(begin, end);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kernels::cpu
}  // namespace shardgrad
