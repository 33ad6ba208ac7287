#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

/// The dtype and device of a new tensor, and whether it gets a gradient.
struct TensorOptions {
  /// By default float32, or what the values given suggest.
  std::optional<DType> dtype;
  /// Where the elements are stored.
  Device device = cpu;
  /// Makes the tensor a leaf that gets a gradient. It must then be floating-point.
  bool requires_grad = false;
};

namespace detail {

/// A number, or nested braces of them.
struct Literal {
  template <class T>
    requires std::is_arithmetic_v<T>
  Literal(T value) : values{Scalar(value)} {}
  Literal(std::initializer_list<Literal> rows);

  Shape shape;
  std::vector<Scalar> values;
};

Tensor from_bytes(std::span<const std::byte> bytes, DType dtype, const Shape& shape,
                  TensorOptions options);

}  // namespace detail

/// A tensor from a number or nested braces: `tensor({{1.0, 2.0}, {3.0, 4.0}})`. Reals give float32
/// and integers int64.
Tensor tensor(const detail::Literal& values, TensorOptions options = {});

/// Copies a vector, array or span, keeping its element type. One size may be -1.
template <class Range>
  requires Element<typename Range::value_type>
Tensor from_data(const Range& values, const Shape& shape = {-1}, TensorOptions options = {}) {
  using T = typename Range::value_type;
  if constexpr (std::is_same_v<Range, std::vector<bool>>) {
    const std::vector<std::uint8_t> unpacked(values.begin(), values.end());
    return detail::from_bytes(std::as_bytes(std::span(unpacked)), boolean, shape, options);
  } else {
    return detail::from_bytes(std::as_bytes(std::span(values)), detail::dtype_of<T>, shape,
                              options);
  }
}

/// A tensor whose elements are not initialised.
Tensor empty(const Shape& shape, TensorOptions options = {});
/// A tensor filled with `value`. By default a real gives float32, an integer int64 and a bool bool.
Tensor full(const Shape& shape, Scalar value, TensorOptions options = {});
/// A tensor of zeros, float32 by default.
Tensor zeros(const Shape& shape, TensorOptions options = {});
/// A tensor of ones, float32 by default.
Tensor ones(const Shape& shape, TensorOptions options = {});
///@{
/// A constant tensor with the shape, dtype and device of `other`. If `other` is split, so is the
/// result. It needs no gradient.
Tensor full_like(const Tensor& other, Scalar value);
Tensor zeros_like(const Tensor& other);
Tensor ones_like(const Tensor& other);
///@}
/// 0, 1, 2, ... up to but without `end`. By default an integer gives int64 and a real float32.
Tensor arange(Scalar end, TensorOptions options = {});
/// `start`, `start + step`, ... up to but without `end`. Three integers give int64 by default.
Tensor arange(Scalar start, Scalar end, Scalar step = 1, TensorOptions options = {});
/// The identity matrix of `size` rows, float32 by default.
Tensor eye(std::int64_t size, TensorOptions options = {});

}  // namespace shardgrad
