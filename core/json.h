#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace shardgrad {

struct JsonLimits {
  /// How many objects and arrays may be open at once. Copying and printing a parsed value recurse.
  int depth = 64;
  /// A parsed value takes many times the memory of its text.
  std::int64_t values = std::numeric_limits<std::int64_t>::max();
  /// Parsers keep one of two equal keys in silence.
  bool unique_keys = false;
};

/// What makes `text` unsafe to give to a JSON parser, as words that follow a file's name: "is
/// nested too deeply". It reads the text once and builds no values.
std::optional<std::string> find_json_fault(std::string_view text, const JsonLimits& limits);

namespace detail {

/// NaN and infinity become null.
std::string to_json_text(double number);
std::string to_json_text(const std::string& text);

}  // namespace detail
}  // namespace shardgrad
