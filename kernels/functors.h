#pragma once

#include <concepts>
#include <cstdint>
#include <numbers>
#include <variant>

#include "shardgrad/kernels/math.h"

// All elementwise maths, written once for every device. A functor takes up to three values of the
// compute type: float, double or int64. Truth values travel as 0 and 1.
namespace shardgrad::kernels::functor {

template <class T>
concept Real = std::floating_point<T>;

/// The base of functors that take many instructions. A GPU computes those one element at a time.
struct Long {};

// clang-format off
struct Copy { SHARDGRAD_INLINE auto operator()(auto x) const { return x; } };
struct Add { SHARDGRAD_INLINE auto operator()(auto a, auto b) const { return a + b; } };
struct Sub { SHARDGRAD_INLINE auto operator()(auto a, auto b) const { return a - b; } };
struct Mul { SHARDGRAD_INLINE auto operator()(auto a, auto b) const { return a * b; } };
struct Div { SHARDGRAD_INLINE auto operator()(Real auto a, Real auto b) const { return a / b; } };
struct AddProduct { SHARDGRAD_INLINE auto operator()(auto a, auto b, auto c) const { return a + b * c; } };
struct Maximum { SHARDGRAD_INLINE auto operator()(auto a, auto b) const { return math::maximum(a, b); } };
struct Minimum { SHARDGRAD_INLINE auto operator()(auto a, auto b) const { return math::minimum(a, b); } };

struct Equal { SHARDGRAD_INLINE bool operator()(auto a, auto b) const { return a == b; } };
struct NotEqual { SHARDGRAD_INLINE bool operator()(auto a, auto b) const { return a != b; } };
struct Less { SHARDGRAD_INLINE bool operator()(auto a, auto b) const { return a < b; } };
struct LessEqual { SHARDGRAD_INLINE bool operator()(auto a, auto b) const { return a <= b; } };
struct Greater { SHARDGRAD_INLINE bool operator()(auto a, auto b) const { return a > b; } };
struct GreaterEqual { SHARDGRAD_INLINE bool operator()(auto a, auto b) const { return a >= b; } };
struct And { SHARDGRAD_INLINE bool operator()(auto a, auto b) const { return a != 0 && b != 0; } };
struct Or { SHARDGRAD_INLINE bool operator()(auto a, auto b) const { return a != 0 || b != 0; } };
struct Where { SHARDGRAD_INLINE auto operator()(auto keep, auto a, auto b) const { return keep != 0 ? a : b; } };

struct Abs { SHARDGRAD_INLINE auto operator()(auto x) const { return x <= 0 ? 0 - x : x; } };
struct Sign { SHARDGRAD_INLINE int operator()(auto x) const { return (x > 0 ? 1 : 0) - (x < 0 ? 1 : 0); } };
struct Floor { SHARDGRAD_INLINE auto operator()(Real auto x) const { return std::floor(x); } };
struct Ceil { SHARDGRAD_INLINE auto operator()(Real auto x) const { return std::ceil(x); } };
struct Round { SHARDGRAD_INLINE auto operator()(Real auto x) const { return std::rint(x); } };
struct Exp { SHARDGRAD_INLINE auto operator()(Real auto x) const { return math::exp(x); } };
struct Expm1 : Long { SHARDGRAD_INLINE auto operator()(Real auto x) const { return std::expm1(x); } };
struct Erf : Long { SHARDGRAD_INLINE auto operator()(Real auto x) const { return std::erf(x); } };
struct Log { SHARDGRAD_INLINE auto operator()(Real auto x) const { return math::log(x); } };
struct Log1p : Long { SHARDGRAD_INLINE auto operator()(Real auto x) const { return std::log1p(x); } };
struct Sqrt { SHARDGRAD_INLINE auto operator()(Real auto x) const { return std::sqrt(x); } };
struct Rsqrt { SHARDGRAD_INLINE auto operator()(Real auto x) const { return 1 / std::sqrt(x); } };
struct Sin : Long { SHARDGRAD_INLINE auto operator()(Real auto x) const { return std::sin(x); } };
struct Cos : Long { SHARDGRAD_INLINE auto operator()(Real auto x) const { return std::cos(x); } };
// clang-format on

/// For integer products that are meant to overflow, since a GPU's compiler has no -fwrapv.
template <std::integral T>
SHARDGRAD_INLINE T wrapping_product(T a, T b) {
  return static_cast<T>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
}

struct Pow : Long {
  SHARDGRAD_INLINE auto operator()(Real auto base, Real auto exponent) const {
    return std::pow(base, exponent);
  }
  SHARDGRAD_INLINE auto operator()(std::integral auto base, std::integral auto exponent) const {
    if (exponent < 0 && base != 1 && base != -1) return decltype(base){0};
    decltype(base) result = 1;
    for (; exponent != 0; exponent /= 2, base = wrapping_product(base, base))
      result = wrapping_product(result, exponent % 2 != 0 ? base : 1);
    return result;
  }
};

/// Has the divisor's sign, as in Python, where C++'s has the dividend's.
struct Remainder : Long {
  template <class T>
  SHARDGRAD_INLINE T operator()(T a, T b) const {
    T rest = 0;
    if constexpr (Real<T>) {
      rest = std::fmod(a, b);
    } else if (b != 0 && b != -1) {  // a % 0 traps, and so does the least integer % -1
      rest = a % b;
    }
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }
};

struct FloorDivide : Long {
  /// floor(a / b) is one too large if the quotient rounds up to a whole number, as 1 / 0.1 does.
  template <Real T>
  SHARDGRAD_INLINE T operator()(T a, T b) const {
    if (b == 0) return a / b;
    const T rest = std::fmod(a, b);
    return std::rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  }
  template <std::integral T>
  SHARDGRAD_INLINE T operator()(T a, T b) const {
    if (b == 0 || b == -1) return wrapping_product(a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  }
};

// An activation also knows its slope, which `Gradient` turns into its backward kernel. With
// `from_output`, the slope is a function of the result, so that the input need not be kept.

struct Relu {
  static constexpr bool from_output = true;
  SHARDGRAD_INLINE auto operator()(auto x) const { return x < 0 ? 0 : x; }
  template <Real T>
  SHARDGRAD_INLINE static T slope(T y) {
    return y <= 0 ? 0 : 1;
  }
};

struct Sigmoid {
  static constexpr bool from_output = true;
  SHARDGRAD_INLINE auto operator()(Real auto x) const { return math::sigmoid(x); }
  SHARDGRAD_INLINE static auto slope(Real auto y) { return y * (1 - y); }
};

struct Tanh {
  static constexpr bool from_output = true;
  SHARDGRAD_INLINE auto operator()(Real auto x) const { return math::tanh(x); }
  SHARDGRAD_INLINE static auto slope(Real auto y) { return 1 - y * y; }
};

struct Silu {
  static constexpr bool from_output = false;
  SHARDGRAD_INLINE auto operator()(Real auto x) const { return x * math::sigmoid(x); }
  SHARDGRAD_INLINE static auto slope(Real auto x) {
    const auto gate = math::sigmoid(x);
    return gate * (1 + x * (1 - gate));
  }
};

struct Gelu {
  static constexpr bool from_output = false;
  SHARDGRAD_INLINE auto operator()(Real auto x) const { return x * math::normal_cdf(x); }
  template <Real T>
  SHARDGRAD_INLINE static T slope(T x) {
    constexpr T peak_density = std::numbers::inv_sqrtpi_v<T> / std::numbers::sqrt2_v<T>;
    return math::normal_cdf(x) + x * peak_density * math::exp(x * x * T{-0.5});
  }
};

/// x (1 + tanh(u)) / 2, computed as x sigmoid(2u).
struct GeluTanh {
  static constexpr bool from_output = false;
  static constexpr double linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  static constexpr double cubic = linear * 0.044715;

  template <Real T>
  SHARDGRAD_INLINE static T gate(T x) {
    return math::quick_sigmoid(x * (T{linear} + T{cubic} * x * x));
  }
  SHARDGRAD_INLINE auto operator()(Real auto x) const { return x * gate(x); }
  template <Real T>
  SHARDGRAD_INLINE static T slope(T x) {
    const T open = gate(x);
    return open + open * (1 - open) * x * (T{linear} + T{3 * cubic} * x * x);
  }
};

template <class Activation>
struct Gradient {
  SHARDGRAD_INLINE auto operator()(Real auto grad, Real auto saved) const {
    const auto slope = Activation::slope(saved);
    return slope == 0 ? 0 : grad * slope;  // a flat stretch stops an infinite gradient too
  }
};

struct SwiGlu {
  SHARDGRAD_INLINE auto operator()(Real auto gate, Real auto up) const { return Silu{}(gate)*up; }
};

struct SwiGluGateGradient {
  SHARDGRAD_INLINE auto operator()(Real auto grad, Real auto gate, Real auto up) const {
    return Gradient<Silu>{}(grad * up, gate);
  }
};

struct Dropout {
  SHARDGRAD_INLINE auto operator()(Real auto x, Real auto keep, Real auto scale) const {
    return x * keep * scale;
  }
};

using Any = std::variant<Copy, Add, Sub, Mul, Div, AddProduct, Maximum, Minimum, Equal, NotEqual,
                         Less, LessEqual, Greater, GreaterEqual, And, Or, Where, Abs, Sign, Exp,
                         Floor, Ceil, Round, Expm1, Erf, Remainder, FloorDivide, Log, Log1p, Sqrt,
                         Rsqrt, Sin, Cos, Pow, Relu, Sigmoid, Tanh, Silu, Gelu, GeluTanh,
                         Gradient<Relu>, Gradient<Sigmoid>, Gradient<Tanh>, Gradient<Silu>,
                         Gradient<Gelu>, Gradient<GeluTanh>, SwiGlu, SwiGluGateGradient, Dropout>;

}  // namespace shardgrad::kernels::functor
