#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace shardgrad {

/// What `find_json_fault` accepts.
struct JsonLimits {
  /// How deeply objects and arrays may nest. Copying or printing a parsed value recurses, so deep
  /// nesting would overflow the stack.
  int depth = 64;
  /// The most values in the whole text. A parsed value takes many times the memory of its text.
  std::int64_t values = std::numeric_limits<std::int64_t>::max();
  /// Whether to refuse an object with two equal keys, of which a parser would silently keep one.
  bool unique_keys = false;
};

/// Says why `text` is invalid or beyond the limits, or returns nothing if it is safe to parse. The
/// words are meant to follow a file's name: "is nested too deeply". It builds no JSON values.
std::optional<std::string> find_json_fault(std::string_view text, const JsonLimits& limits);

namespace detail {

/// NaN and infinity become null.
std::string to_json_text(double number);
std::string to_json_text(const std::string& text);

}  // namespace detail
}  // namespace shardgrad
