#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <string>

namespace samples {

/// A token that is found in the text before that is split, and is never merged.
struct AddedToken {
  std::string text;
  std::int32_t id = 0;
  bool normalized = false;  ///< looked for after the normalizer, and so after the others
  bool lstrip = false;      ///< takes the space before it along
  bool rstrip = false;
};

/// Finds the leftmost of several added tokens, and of those the longest.
class AddedTokens {
 public:
  struct Match {
    std::size_t start;
    const AddedToken* token;  ///< null if there is none
  };

  void add(const AddedToken& token);
  bool empty() const { return tokens_.empty(); }
  bool any_lstrip() const { return any_lstrip_; }
  /// Unless the text `ends` here, it stops without a token where more text could complete one.
  Match find(std::string_view text, bool ends) const;

 private:
  std::map<std::string, AddedToken, std::less<>> tokens_;
  std::bitset<256> first_bytes_;
  bool any_lstrip_ = false;
};

}  // namespace samples
