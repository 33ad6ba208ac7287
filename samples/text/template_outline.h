#pragma once

#include <map>

#include "text/template_statements.h"

namespace samples {

/// What a chat template writes around one message, as text with blanks where the message's own
/// words would go. It only serves to recognise a template, and is never given a real conversation.
///
/// A phrase is a Jinja expression. A blank is a placeholder for the unknown value of a phrase.
struct TemplateOutline {
  /// The values of names and of whole phrases, such as `loop.first` and `message.role`. The loop's
  /// variable is called `message`, whatever the template calls it.
  using Facts = std::map<std::string, std::string>;

  /// Follows the branches that the facts choose, and throws if the facts do not decide a condition.
  /// Any other phrase that they do not cover becomes a blank. Error messages start with `source`.
  TemplateOutline(const std::vector<Statement>& statements, Facts facts, const std::string& source);

  /// The blank for a phrase. `true`, `false`, `none` and `undefined` are written as blanks too.
  static std::string blank(std::string_view phrase);
  static bool has_blanks(std::string_view text);

  std::string before;  ///< what is written before the loop over the messages
  std::string turn;
  std::string after;
  bool skips_first = false;  ///< the loop starts at the second message
};

}  // namespace samples
