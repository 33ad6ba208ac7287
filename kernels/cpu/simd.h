#pragma once

#include <array>
#include <cstdint>

#include "shardgrad/kernels/math.h"

// Kernels are scalar loops, compiled once per instruction set and vectorised by the compiler; the
// set is chosen at run time. Bodies capture by value, so that their variables stay in registers.
namespace shardgrad::kernels::cpu {

enum class Isa : std::uint8_t { baseline, avx2, avx512 };

Isa detect_isa();
inline Isa isa() {
  static const Isa detected = detect_isa();
  return detected;
}

/// The width of a vector register, as a type.
template <int Bytes>
using VectorBytes = std::integral_constant<int, Bytes>;

template <class Body>
[[gnu::flatten, gnu::noinline]] auto compiled_for_baseline(const Body& shared) {
  const Body body = shared;
  return body(VectorBytes<16>{});
}

#ifdef __x86_64__
template <class Body>
[[gnu::flatten, gnu::target("avx2,fma")]] auto compiled_for_avx2(const Body& shared) {
  const Body body = shared;
  return body(VectorBytes<32>{});
}

template <class Body>
[[gnu::flatten, gnu::target("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq")]] auto
compiled_for_avx512(const Body& shared) {
  const Body body = shared;
  return body(VectorBytes<64>{});
}
#endif

/// Runs `body(VectorBytes)` as compiled for this CPU. Only float is worth three copies of the code.
template <class T, class Body>
auto vectorised(const Body& body) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<T, float>) {
    if (isa() == Isa::avx512) return compiled_for_avx512(body);
    if (isa() == Isa::avx2) return compiled_for_avx2(body);
  }
#endif
  return compiled_for_baseline(body);
}

/// Calls `body(i)` for each i in [0, n). No iteration may depend on another.
template <class T, class Body>
void simd_for(std::int64_t n, const Body& shared) {
  vectorised<T>([n, &shared](auto /*width*/) {
    const Body body = shared;
#pragma omp simd
    for (std::int64_t i = 0; i < n; ++i) body(i);
  });
}

/// Folds `term(i)` into 32 independent lanes, which hides the latency of `combine` and fixes the
/// order of a sum whatever the vector width.
template <class T, class Combine, class Term>
T simd_reduce(std::int64_t n, T identity, const Combine& combine, const Term& shared) {
  return vectorised<T>([=, &shared](auto /*width*/) {
    const Term term = shared;
    constexpr std::int64_t lanes = 32;
    std::array<T, lanes> partial;
    partial.fill(identity);
    std::int64_t first = 0;
    for (; first + lanes <= n; first += lanes) {
#pragma omp simd
      for (std::int64_t i = 0; i < lanes; ++i) partial[i] = combine(partial[i], term(first + i));
    }
    for (std::int64_t i = 0; i < n - first; ++i) partial[i] = combine(partial[i], term(first + i));
#pragma GCC unroll 5
    for (std::int64_t half = lanes / 2; half > 0; half /= 2) {
      for (std::int64_t i = 0; i < half; ++i) partial[i] = combine(partial[i], partial[i + half]);
    }
    return partial[0];
  });
}

template <class T, class Term>
T simd_sum(std::int64_t n, const Term& term) {
  return simd_reduce<T>(n, 0, [](T a, T b) { return a + b; }, term);
}

/// The largest value that is not NaN.
template <class T>
T simd_max(std::int64_t n, const T* values) {
  return simd_reduce<T>(
      n, -math::infinity<T>, [](T a, T b) { return b > a ? b : a; },
      [=](std::int64_t i) { return values[i]; });
}

}  // namespace shardgrad::kernels::cpu
