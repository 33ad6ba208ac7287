#pragma once

#include <string>
#include <vector>

namespace samples {

/// The words of one Jinja tag. A string is stored as an opening ' and its letters, with escapes
/// resolved and no closing quote.
using Statement = std::vector<std::string>;

/// Parses a chat template into a normal form: comments and layout are dropped, `['role']` becomes
/// `.role`, and all output becomes a `print` statement. Error messages start with `source`.
std::vector<Statement> template_statements(std::string text, const std::string& source);

}  // namespace samples
