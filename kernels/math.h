#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <numbers>

#include "shardgrad/core/half.h"

// The C library's float functions are calls, which stop a loop from vectorising. These are plain
// arithmetic and selects, good to a few units in the last place. Doubles use the C library.
namespace shardgrad::kernels::math {

template <class T>
inline constexpr T infinity = std::numeric_limits<T>::infinity();

/// The polynomial with these coefficients, lowest power first.
template <class... Higher>
SHARDGRAD_INLINE float polynomial(float x, float lowest, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return lowest;
  } else {
    return lowest + x * polynomial(x, higher...);
  }
}

SHARDGRAD_INLINE double exp(double x) { return std::exp(x); }

/// Results below 2^-124 become 0, which also keeps slow subnormals out of softmax.
SHARDGRAD_INLINE float exp(float x) {
#ifdef __CUDA_ARCH__
  return x < -86.0F ? 0.0F : expf(x);  // a GPU has an instruction for 2^x
#else
  // exp(x) = 2^n exp(r). Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  constexpr float shifter = 0x1.8p23F;
  const float capped = x > 89.0F ? 89.0F : x;
  const float shifted = capped * std::numbers::log2e_v<float> + shifter;
  const float n = shifted - shifter;
  const float r = (capped - n * 0x1.63p-1F) + n * 2.12194440e-4F;  // ln 2 in two parts
  // Twice exp(r) times 2^(n-1), because 2^128 is not a float.
  const float twice =
      polynomial(r, 2.0F, 2.0F, 1.0F, 1.0F / 3, 1.0F / 12, 1.0F / 60, 1.0F / 360, 1.0F / 2520);
  const float result = twice * detail::float_of((detail::bits_of(shifted) + 126U) << 23U);
  return x < -86.0F ? 0.0F : result;
#endif
}

SHARDGRAD_INLINE double log(double x) { return std::log(x); }

SHARDGRAD_INLINE float log(float x) {
  // x = 2^n m with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
  const bool subnormal = x < 0x1p-126F;
  const std::uint32_t bits = detail::bits_of(subnormal ? x * 0x1p23F : x);
  const std::int32_t n = static_cast<std::int32_t>(bits - 0x3F3504F3U) >> 23;
  const float m = detail::float_of(bits - (static_cast<std::uint32_t>(n) << 23U));
  const float s = (m - 1) / (m + 1);
  const float exponent = static_cast<float>(n) - (subnormal ? 23.0F : 0.0F);
  float result = exponent * std::numbers::ln2_v<float> +
                 s * polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  result = x == infinity<float> ? x : result;
  result = x == 0 ? -infinity<float> : result;
  return x >= 0 ? result : std::numeric_limits<float>::quiet_NaN();
}

template <std::floating_point T>
SHARDGRAD_INLINE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

/// A sigmoid that is a few bits less exact on a GPU. With true division, GELU would spend longer on
/// arithmetic than on reading and writing memory.
template <std::floating_point T>
SHARDGRAD_INLINE T quick_sigmoid(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, float>) return __fdividef(1, 1 + __expf(-x));
#endif
  return sigmoid(x);
}

SHARDGRAD_INLINE double tanh(double x) { return std::tanh(x); }

SHARDGRAD_INLINE float tanh(float x) {
  // The series avoids the cancellation near 0.
  const float series =
      x * polynomial(x * x, 1.0F, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835);
  const float far = std::copysign(1 - 2 / (exp(2 * std::abs(x)) + 1), x);
  return std::abs(x) < 0.25F ? series : far;
}

SHARDGRAD_INLINE double normal_cdf(double x) { return 0.5 * std::erfc(-x / std::numbers::sqrt2); }

/// From formula 7.1.26 of Abramowitz and Stegun, with an absolute error near 1e-7.
SHARDGRAD_INLINE float normal_cdf(float x) {
  const float z = std::abs(x) * (std::numbers::sqrt2_v<float> / 2);
  const float t = 1 / (1 + 0.3275911F * z);
  const float tail =
      0.5F * t * exp(-z * z) *
      polynomial(t, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F);
  return x < 0 ? tail : 1 - tail;
}

/// The larger and the smaller of two values, or NaN if either is.
template <class T>
SHARDGRAD_INLINE T maximum(T a, T b) {
  const T larger = a > b ? a : b;
  return a != a ? a : larger;
}
template <class T>
SHARDGRAD_INLINE T minimum(T a, T b) {
  const T smaller = a < b ? a : b;
  return a != a ? a : smaller;
}

}  // namespace shardgrad::kernels::math
