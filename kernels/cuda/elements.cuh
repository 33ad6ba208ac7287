#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "shardgrad/kernels/cuda/cuda.h"
#include "shardgrad/kernels/cuda/launch.cuh"

// Kernels are compiled per compute type, not per dtype. The dtype is a run-time value: a branch on
// it is the same for a whole grid, and costs little beside the trip to memory.
namespace shardgrad::kernels::cuda {

using detail::ceil_div;
using detail::dtype_of;

/// The elements in a wide access: 16 bytes of a 16-bit type, or twice 16 bytes of float32.
inline constexpr int wide = 8;

/// An array's memory. An undefined array gives null.
struct Elements {
  std::byte* data = nullptr;
  DType dtype = float32;

  template <class T>
  SHARDGRAD_INLINE T* as() const {
    return reinterpret_cast<T*>(data);
  }
  SHARDGRAD_INLINE explicit operator bool() const { return data != nullptr; }
};

inline Elements elements_of(const Array& array) {
  return array.defined() ? Elements{array.bytes().data(), array.dtype()} : Elements{};
}

inline bool is_aligned(Elements elements) {
  return reinterpret_cast<std::uintptr_t>(elements.data) % sizeof(uint4) == 0;
}

/// Whether all of them can be accessed in wide packs, at indices that are multiples of `wide`.
template <class... More>
bool allow_wide(Elements elements, More... more) {
  return is_floating_point(elements.dtype) && elements.dtype != float64 && is_aligned(elements) &&
         (allow_wide(more) && ...);
}

template <class Body>
__device__ __forceinline__ void with_element(Elements elements, std::int64_t index, Body body) {
  // clang-format off
  switch (elements.dtype) {
    case boolean: return body(elements.as<bool>()[index]);
    case uint8: return body(elements.as<std::uint8_t>()[index]);
    case int32: return body(elements.as<std::int32_t>()[index]);
    case int64: return body(elements.as<std::int64_t>()[index]);
    case float16: return body(elements.as<detail::Float16>()[index]);
    case bfloat16: return body(elements.as<detail::BFloat16>()[index]);
    case float32: return body(elements.as<float>()[index]);
    case float64: return body(elements.as<double>()[index]);
  }
  // clang-format on
}

template <class T>
__device__ __forceinline__ T read(Elements from, std::int64_t index) {
  T value{};
  with_element(from, index, [&](const auto& element) { detail::convert(element, value); });
  return value;
}

template <class T>
__device__ __forceinline__ void write(Elements to, std::int64_t index, T value) {
  with_element(to, index, [&](auto& element) { detail::convert(value, element); });
}

/// Neighbouring values in registers. For memory accesses, `Width` is 1, or `wide` with floats.
template <class T, int Width>
struct Pack {
  static constexpr int width = Width;
  T values[Width];

  __device__ __forceinline__ T& operator[](int k) { return values[k]; }
  __device__ __forceinline__ const T& operator[](int k) const { return values[k]; }
};

/// Calls `body(k)` for k in [0, Count), unrolled: registers cannot be indexed at run time.
template <int Count, class Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int k = 0; k < Count; ++k) body(k);
}

struct WideBits {
  uint4 low;
  uint4 high;  // of float32 only
};

/// A pack on its way from memory. A thread stalls at the first use of what it loads, so several
/// `fetch`es before the first `unpack` overlap.
template <class T, int Width>
using Fetched = std::conditional_t<Width == 1, Pack<T, 1>, WideBits>;

template <class T, int Width>
__device__ __forceinline__ Fetched<T, Width> fetch(Elements from, std::int64_t index) {
  if constexpr (Width == 1) {
    return {read<T>(from, index)};
  } else {
    const bool full = from.dtype == float32;
    const auto* source = reinterpret_cast<const uint4*>(from.data + index * (full ? 4 : 2));
    WideBits bits{source[0], {}};
    if (full) bits.high = source[1];
    return bits;
  }
}

template <class T>
__device__ __forceinline__ Pack<T, 1> unpack(Pack<T, 1> value, DType /*dtype*/) {
  return value;
}

__device__ __forceinline__ Pack<float, wide> unpack(const WideBits& bits, DType dtype) {
  const auto& [low, high] = bits;
  const std::uint32_t words[wide] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  Pack<float, wide> pack;
  if (dtype == float32) {
    unrolled<wide>([&](int k) { pack[k] = detail::float_of(words[k]); });
  } else if (dtype == bfloat16) {
    unrolled<wide / 2>([&](int k) {
      pack[2 * k] = detail::float_of(words[k] << 16U);
      pack[2 * k + 1] = detail::float_of(words[k] & 0xFFFF0000U);
    });
  } else {
    unrolled<wide>([&](int k) {
      const __half_raw half{static_cast<std::uint16_t>(words[k / 2] >> (k % 2 * 16))};
      pack[k] = __half2float(half);
    });
  }
  return pack;
}

template <class T, int Width>
__device__ __forceinline__ Pack<T, Width> load(Elements from, std::int64_t index) {
  return unpack(fetch<T, Width>(from, index), from.dtype);
}

template <class T>
__device__ __forceinline__ void store(Elements to, std::int64_t index, Pack<T, 1> pack) {
  write(to, index, pack[0]);
}

__device__ __forceinline__ void store(Elements to, std::int64_t index,
                                      const Pack<float, wide>& pack) {
  if (to.dtype == float32) {
    auto* target = reinterpret_cast<uint4*>(to.as<float>() + index);
    const auto bits = [&](int k) { return detail::bits_of(pack[k]); };
    target[0] = {bits(0), bits(1), bits(2), bits(3)};
    target[1] = {bits(4), bits(5), bits(6), bits(7)};
    return;
  }
  const auto joined = [](auto pair) { return pair.x | std::uint32_t{pair.y} << 16U; };
  std::uint32_t words[wide / 2];
  if (to.dtype == bfloat16) {
    unrolled<wide / 2>([&](int k) {
      words[k] = joined(__nv_bfloat162_raw(__floats2bfloat162_rn(pack[2 * k], pack[2 * k + 1])));
    });
  } else {
    unrolled<wide / 2>([&](int k) {
      words[k] = joined(__half2_raw(__floats2half2_rn(pack[2 * k], pack[2 * k + 1])));
    });
  }
  *reinterpret_cast<uint4*>(to.data + 2 * index) = {words[0], words[1], words[2], words[3]};
}

/// Calls `body.template operator()<T>()` with the compute type of a floating dtype.
template <class Body>
void with_real(DType dtype, const Body& body) {
  dtype == float64 ? body.template operator()<double>() : body.template operator()<float>();
}

/// Calls `body.template operator()<T, Width>()`, for a floating dtype.
template <class Body>
void with_real_packs(DType dtype, bool is_wide, const Body& body) {
  if (dtype == float64) return body.template operator()<double, 1>();
  is_wide ? body.template operator()<float, wide>() : body.template operator()<float, 1>();
}

/// The same for any dtype.
template <class Body>
void with_packs(DType dtype, bool is_wide, const Body& body) {
  if (is_floating_point(dtype)) return with_real_packs(dtype, is_wide, body);
  body.template operator()<std::int64_t, 1>();
}

}  // namespace shardgrad::kernels::cuda
