#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <string>

namespace samples {

/// A token such as <|endoftext|>. It is looked for before the text is split into words, and is
/// never merged with its neighbours.
struct AddedToken {
  std::string text;
  std::int32_t id = 0;
  bool normalized = false;  ///< looked for in the normalized text, after the other added tokens
  bool lstrip = false;      ///< it swallows the white space before it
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
  /// `ends` says that no more text follows. If it is false and more text could complete a token,
  /// the match has the start of that token, and a null `token`.
  Match find(std::string_view text, bool ends) const;

 private:
  std::map<std::string, AddedToken, std::less<>> tokens_;
  std::bitset<256> first_bytes_;
  bool any_lstrip_ = false;
};

}  // namespace samples
