#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace samples {

/// All that a known chat template does. A turn is `open`, the role, `close`, the words, `end` and
/// `after_end`.
struct ChatFormat {
  /// What happens to an assistant's `<think>…</think>`.
  enum class Thoughts : std::uint8_t {
    untouched,
    /// As in Qwen3: dropped up to the user's last turn, and always there in the last turn of all.
    only_latest,
    /// And taken from a message's reasoning_content, if it has one.
    only_latest_or_field
  };

  /// Recognises the template of a model folder as ChatML or Llama 3's, or throws.
  static ChatFormat read(const std::filesystem::path& folder);

  std::string header(const std::string& role) const { return open + role + close; }

  std::string open;
  std::string close;
  std::string end;
  std::string after_end;
  bool trims = false;
  Thoughts thoughts = Thoughts::untouched;
  /// A user's turn that has `<tool_response>…</tool_response>` is passed over, and not only one
  /// that has nothing else.
  bool tool_answers_anywhere = false;
  std::string before_system;   ///< all that precedes the words of a first, system message
  std::string without_system;  ///< all that precedes any other first turn
  std::string ending;
  std::string prompt;  ///< the ending when the assistant is to answer
};

}  // namespace samples
