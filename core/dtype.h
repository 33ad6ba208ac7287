#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <type_traits>

namespace shardgrad {

/// Element types, in the order of type promotion.
enum class DType : std::uint8_t {
  boolean,   ///< `bool`, in one byte
  uint8,     ///< `std::uint8_t`
  int32,     ///< `std::int32_t`
  int64,     ///< `std::int64_t`, the type of indices and class labels
  float16,   ///< IEEE half precision: 11 significant bits, and values up to 65,504
  bfloat16,  ///< the upper half of a float32: its range, with 8 significant bits
  float32,   ///< `float`, the default
  float64    ///< `double`
};
using enum DType;

/// True for float16, bfloat16, float32 and float64.
constexpr bool is_floating_point(DType dtype) { return dtype >= float16; }

/// The bytes that one element takes.
constexpr std::int64_t element_size(DType dtype) {
  if (dtype == boolean || dtype == uint8) return 1;
  if (dtype == float16 || dtype == bfloat16) return 2;
  return dtype == int32 || dtype == float32 ? 4 : 8;
}

/// The dtype of an op's result for operands of these dtypes, by PyTorch's rules: the later one in
/// `DType`, except that float16 with bfloat16 gives float32.
constexpr DType promote_types(DType a, DType b) {
  if (a != b && element_size(a) == 2 && element_size(b) == 2) return float32;
  return a > b ? a : b;
}

/// The dtype's name, such as "float32" or "bool".
std::string to_string(DType dtype);
/// Prints what `to_string` returns.
std::ostream& operator<<(std::ostream& stream, DType dtype);

/// The C++ types that tensors are made from and read into.
template <class T>
concept Element =
    std::is_same_v<T, bool> || std::is_same_v<T, std::uint8_t> || std::is_same_v<T, std::int32_t> ||
    std::is_same_v<T, std::int64_t> || std::is_same_v<T, float> || std::is_same_v<T, double>;

namespace detail {

template <class T>
inline constexpr DType dtype_of = T::dtype;
template <>
inline constexpr DType dtype_of<bool> = boolean;
template <>
inline constexpr DType dtype_of<std::uint8_t> = uint8;
template <>
inline constexpr DType dtype_of<std::int32_t> = int32;
template <>
inline constexpr DType dtype_of<std::int64_t> = int64;
template <>
inline constexpr DType dtype_of<float> = float32;
template <>
inline constexpr DType dtype_of<double> = float64;

}  // namespace detail
}  // namespace shardgrad
