#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "shardgrad/core/dtype.h"
#include "shardgrad/core/portable.h"

namespace shardgrad::detail {

// The 16-bit types only store values; arithmetic happens in float. Both round to nearest even, and
// convert without branches so that loops over them vectorise.

SHARDGRAD_INLINE std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
SHARDGRAD_INLINE float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// The upper half of a float.
struct BFloat16 {
  static constexpr DType dtype = bfloat16;
  std::uint16_t bits;

  SHARDGRAD_INLINE static std::uint16_t encode(float value) {
    const std::uint32_t wide = bits_of(value);
    const std::uint32_t rounded = (wide + 0x7FFFU + ((wide >> 16U) & 1U)) >> 16U;
    return static_cast<std::uint16_t>(value != value ? 0x7FC0U : rounded);
  }
  SHARDGRAD_INLINE static float decode(std::uint32_t narrow) { return float_of(narrow << 16U); }
};

/// IEEE 754 binary16: 5 bits of exponent with bias 15, and 10 of fraction.
struct Float16 {
  static constexpr DType dtype = float16;
  static constexpr std::uint32_t rebias = (127U - 15U) << 23U;
  std::uint16_t bits;

  SHARDGRAD_INLINE static std::uint16_t encode(float value) {
    const std::uint32_t wide = bits_of(value) & 0x7FFFFFFFU;
    const float size = float_of(wide);
    const std::uint32_t normal = (wide - rebias + 0xFFFU + ((wide >> 13U) & 1U)) >> 13U;
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const std::uint32_t subnormal = bits_of(size + 0.5F) - bits_of(0.5F);
    std::uint32_t narrow = size < 0x1p-14F ? subnormal : normal;
    narrow = size >= 65520.0F ? 0x7C00U : narrow;
    narrow = value != value ? 0x7E00U : narrow;
    return static_cast<std::uint16_t>(narrow | ((bits_of(value) >> 16U) & 0x8000U));
  }
  SHARDGRAD_INLINE static float decode(std::uint32_t narrow) {
    const auto size = static_cast<std::int32_t>(narrow & 0x7FFFU);
    const std::uint32_t normal = ((narrow & 0x7FFFU) << 13U) + rebias;
    std::uint32_t wide = size < 0x400 ? bits_of(static_cast<float>(size) * 0x1p-24F) : normal;
    wide = size >= 0x7C00 ? normal + rebias : wide;
    return float_of(wide | ((narrow & 0x8000U) << 16U));
  }
};

template <class T>
concept Half = std::is_same_v<T, BFloat16> || std::is_same_v<T, Float16>;

/// Converts between any two element types.
template <class To, class From>
SHARDGRAD_INLINE void convert(const From& from, To& to) {
  if constexpr (std::is_same_v<To, From> && Half<To>) {
    to.bits = from.bits;
  } else if constexpr (Half<From>) {
    convert(From::decode(from.bits), to);
  } else if constexpr (Half<To>) {
    to.bits = To::encode(static_cast<float>(from));
  } else if constexpr (std::is_same_v<To, std::uint8_t>) {
    to = static_cast<To>(static_cast<std::int64_t>(from));  // wraps negative reals too
  } else {
    to = static_cast<To>(from);
  }
}

/// Calls `body.template operator()<T>()` with the C++ type of `dtype`.
template <class Body>
decltype(auto) with_type(DType dtype, Body&& body) {
  // clang-format off
  switch (dtype) {
    case boolean: return body.template operator()<bool>();
    case uint8: return body.template operator()<std::uint8_t>();
    case int32: return body.template operator()<std::int32_t>();
    case int64: return body.template operator()<std::int64_t>();
    case float16: return body.template operator()<Float16>();
    case bfloat16: return body.template operator()<BFloat16>();
    case float32: return body.template operator()<float>();
    case float64: break;
  }
  // clang-format on
  return body.template operator()<double>();
}

/// The type in which elements of `dtype` are computed on and summed.
constexpr DType compute_type(DType dtype) {
  if (!is_floating_point(dtype)) return int64;
  return dtype == float64 ? float64 : float32;
}

}  // namespace shardgrad::detail
