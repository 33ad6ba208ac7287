#pragma once

#include <concepts>
#include <cstdint>

#include "shardgrad/core/dtype.h"

namespace shardgrad {

/// A C++ number as the operand of an op. It remembers whether it was a bool, an integer or a real.
class Scalar {
 public:
  template <std::integral T>
  constexpr Scalar(T value)
      : real_(static_cast<double>(value)),
        integer_(static_cast<std::int64_t>(value)),
        dtype_(std::same_as<T, bool> ? boolean : int64) {}
  template <std::floating_point T>
  constexpr Scalar(T value) : real_(static_cast<double>(value)), dtype_(float32) {}

  /// The type of a tensor made from this number: boolean, int64 or float32.
  constexpr DType dtype() const { return dtype_; }

  /// The number, converted to `T` as by `static_cast`.
  template <Element T>
  constexpr T as() const {
    return dtype_ == float32 ? static_cast<T>(real_) : static_cast<T>(integer_);
  }

 private:
  double real_;
  std::int64_t integer_ = 0;
  DType dtype_;
};

}  // namespace shardgrad
