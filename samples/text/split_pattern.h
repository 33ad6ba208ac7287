#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;
struct pcre2_real_match_context_8;
struct pcre2_real_match_data_8;

namespace samples {

/// A regular expression from a tokenizer.json. Those are written for the Oniguruma library, and are
/// translated here so that PCRE2 can run them.
class SplitPattern {
 public:
  /// Throws for a pattern that the two libraries might read differently, that looks behind its
  /// match, or that can match an empty text. Error messages start with `source`.
  SplitPattern(std::string_view expression, const std::string& source);
  /// The expression that matches just `text`.
  static std::string quote(std::string_view text);

  /// Searches with a pattern. Each thread needs a finder of its own.
  class Finder {
   public:
    /// `start == end` if nothing was found. Even then, no match can begin before `start`, whatever
    /// text follows.
    struct Match {
      std::size_t start;
      std::size_t end;
    };

    explicit Finder(const SplitPattern& pattern);
    /// The first match in `text`, which must be valid UTF-8. Unless the text `ends` here, a match
    /// that more text could change is not reported.
    Match find(std::string_view text, bool ends);

   private:
    const SplitPattern& pattern_;
    std::shared_ptr<pcre2_real_match_data_8> found_;
  };

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  std::shared_ptr<pcre2_real_match_context_8> limits_;
};

}  // namespace samples
