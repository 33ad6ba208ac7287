#include "text/added_tokens.h"

namespace samples {

void AddedTokens::add(const AddedToken& token) {
  tokens_.try_emplace(token.text, token);
  first_bytes_.set(static_cast<unsigned char>(token.text.at(0)));
  any_lstrip_ = any_lstrip_ || token.lstrip;
}

AddedTokens::Match AddedTokens::find(std::string_view text, bool ends) const {
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (!first_bytes_[static_cast<unsigned char>(text[at])]) continue;
    const AddedToken* longest = nullptr;
    for (std::size_t length = 1; at + length <= text.size(); ++length) {
      const std::string_view start = text.substr(at, length);
      const auto next = tokens_.lower_bound(start);
      if (next == tokens_.end() || !next->first.starts_with(start)) break;
      if (next->first.size() == length) longest = &next->second;
      if (!ends && at + length == text.size()) return {at, nullptr};
    }
    if (longest != nullptr) return {at, longest};
  }
  return {text.size(), nullptr};
}

}  // namespace samples
