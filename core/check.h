#pragma once

#ifdef __CUDACC__
#define FMT_USE_CONSTEXPR 1  // fmt 9 turns it off for nvcc, and then fails to compile as C++20
#endif
#include <fmt/core.h>

#include <algorithm>
#include <concepts>
#include <string>
#include <utility>

#include "shardgrad/core/device.h"
#include "shardgrad/core/dtype.h"
#include "shardgrad/core/error.h"
#include "shardgrad/core/shape.h"

namespace shardgrad::detail {

[[noreturn]] void throw_error(fmt::string_view text, fmt::format_args values);

/// Throws an Error. Messages read "operation: rule: actual values".
template <class... Values>
[[noreturn]] void fail(fmt::format_string<const Values&...> text, const Values&... values) {
  throw_error(text, fmt::make_format_args(values...));
}

template <class... Values>
void check(bool holds, fmt::format_string<const Values&...> text, const Values&... values) {
  if (!holds) [[unlikely]] {
    throw_error(text, fmt::make_format_args(values...));
  }
}

struct ToStringFormatter {
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  static auto format(const auto& value, fmt::format_context& context) {
    // fmt::format_to would cost each source file that gets here seconds of compiling.
    const std::string text = to_string(value);
    return std::copy(text.begin(), text.end(), context.out());
  }
};

}  // namespace shardgrad::detail

template <>
struct fmt::formatter<shardgrad::Shape> : shardgrad::detail::ToStringFormatter {};
template <>
struct fmt::formatter<shardgrad::DType> : shardgrad::detail::ToStringFormatter {};
template <>
struct fmt::formatter<shardgrad::Device> : shardgrad::detail::ToStringFormatter {};
