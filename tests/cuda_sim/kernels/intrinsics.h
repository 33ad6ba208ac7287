#pragma once

// The functions that CUDA gives to device code, for the threads of `run_grid`.

#include <math.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cuda_sim/kernels/grid.h"

// Barriers. The default argument tells one barrier from another.

inline void __syncthreads(int line = __builtin_LINE()) { cuda_sim::meet_block(line, false); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return cuda_sim::meet_block(line, vote != 0);
}
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return cuda_sim::meet_block(line, vote != 0) != 0;
}
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return cuda_sim::meet_block(line, vote == 0) == 0;
}
inline void __syncwarp(unsigned mask = ~0U) {
  cuda_sim::meet_warp(cuda_sim::WarpOperation::sync, mask, 0, 0);
}
inline void __threadfence_block() {}
inline void __threadfence() {}
inline void __threadfence_system() {}
[[noreturn]] inline void __trap() { cuda_sim::trap(); }

// Votes and shuffles.

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return static_cast<unsigned>(
      cuda_sim::meet_warp(cuda_sim::WarpOperation::vote, mask, vote != 0, 0));
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote == 0) == 0; }

namespace cuda_sim {

template <class T>
T shuffle(unsigned mask, T value, unsigned source) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  const auto bits = meet_warp(WarpOperation::shuffle, mask, std::bit_cast<Bits>(value), source);
  return std::bit_cast<T>(static_cast<Bits>(bits));
}

}  // namespace cuda_sim

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  const unsigned lane = cuda_sim::lane_index();
  return cuda_sim::shuffle(mask, value, (lane & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const unsigned lane = cuda_sim::lane_index();
  return cuda_sim::shuffle(mask, value, (lane & (width - 1)) >= delta ? lane - delta : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const unsigned lane = cuda_sim::lane_index();
  return cuda_sim::shuffle(mask, value, lane + delta <= (lane | (width - 1)) ? lane + delta : lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = warpSize) {
  const unsigned lane = cuda_sim::lane_index();
  const unsigned source = lane ^ flipped;
  return cuda_sim::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

// Memory. Threads only take turns at barriers and warp operations, so every access is atomic.

template <class T>
T __ldg(const T* address) {
  return *address;
}
template <class T>
T __ldcs(const T* address) {
  return *address;
}
template <class T>
T __ldcg(const T* address) {
  return *address;
}
template <class T>
void __stcs(T* address, std::type_identity_t<T> value) {
  *address = value;
}
template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, value);
}
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return atomicExch(address, *address + value);
}
template <class T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return atomicExch(address, *address | value);
}
template <class T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  return atomicExch(address, value < *address ? value : *address);
}
template <class T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return atomicExch(address, value > *address ? value : *address);
}
template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return atomicExch(address, *address == expected ? value : *address);
}

// Arithmetic. The C library declares some of these names, hence their linkage.

extern "C" {
inline float __expf(float x) noexcept { return expf(x); }
inline float __logf(float x) noexcept { return logf(x); }
inline float rsqrtf(float x) noexcept { return 1.0F / sqrtf(x); }
inline double rsqrt(double x) noexcept { return 1.0 / sqrt(x); }
}
inline float rsqrt(float x) noexcept { return rsqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned x, unsigned y) { return std::uint64_t{x} * y >> 32U; }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }

template <class A, class B>
  requires std::is_integral_v<A> && std::is_integral_v<B>
std::common_type_t<A, B> min(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return static_cast<Common>(b) < static_cast<Common>(a) ? b : a;
}
template <class A, class B>
  requires std::is_integral_v<A> && std::is_integral_v<B>
std::common_type_t<A, B> max(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return static_cast<Common>(a) < static_cast<Common>(b) ? b : a;
}
