#pragma once

#include <string>
#include <vector>

namespace samples {

/// The words of one of Jinja's tags. A string is a quote and then its letters, with no escapes.
using Statement = std::vector<std::string>;

/// A chat template in one spelling: with no comments and no layout, `.role` for `['role']`, and
/// `print` for whatever is written out. Errors start with `source`.
std::vector<Statement> template_statements(std::string text, const std::string& source);

}  // namespace samples
