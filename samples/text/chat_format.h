#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace samples {

/// A description of everything that a supported chat template does. A turn is written as `open`,
/// the role, `close`, the message's words, `end` and `after_end`.
struct ChatFormat {
  /// What happens to an assistant's `<think>…</think>`.
  enum class Thoughts : std::uint8_t {
    untouched,
    /// As in Qwen3: it is dropped from the turns before the user's last one. An assistant's turn
    /// that ends the conversation always gets one, even if it is empty.
    only_latest,
    /// The same, but the thoughts come from a message's reasoning_content, if it has one.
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
  /// The search for the user's last turn skips tools' answers. If this is set, any turn that
  /// contains `<tool_response>…</tool_response>` is such an answer, and otherwise only a turn that
  /// starts and ends with those tags.
  bool tool_answers_anywhere = false;
  std::string before_system;   ///< the text before the words of an opening system message
  std::string without_system;  ///< the text before the first turn if it is not the system's
  /// The text after the last turn.
  std::string ending;
  std::string prompt;  ///< replaces `ending` when the assistant is to answer next
};

}  // namespace samples
