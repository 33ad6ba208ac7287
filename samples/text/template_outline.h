#pragma once

#include <map>

#include "text/template_statements.h"

namespace samples {

/// What a chat template writes around one message, as text with blanks where the message's own
/// words would go. It serves to recognise a template, and never sees a conversation.
struct TemplateOutline {
  /// The values of names and of whole phrases, such as `loop.first` and `message.role`. The loop's
  /// variable is called `message`, whatever the template calls it.
  using Facts = std::map<std::string, std::string>;

  /// Keeps the branches that the facts choose, and throws if they leave a condition open. Any
  /// other phrase that they do not cover becomes a blank. Errors start with `source`.
  TemplateOutline(const std::vector<Statement>& statements, Facts facts, const std::string& source);

  /// Stands for the value of a phrase. `true`, `false`, `none` and `undefined` are blanks too.
  static std::string blank(std::string_view phrase);
  static bool has_blanks(std::string_view text);

  std::string before;  ///< the loop over the messages
  std::string turn;
  std::string after;
  bool skips_first = false;  ///< the loop starts at the second message
};

}  // namespace samples
