#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;
struct pcre2_real_match_context_8;
struct pcre2_real_match_data_8;

namespace samples {

/// A regular expression of a tokenizer.json. Those are Oniguruma's, and PCRE2 runs them here.
class SplitPattern {
 public:
  /// Refuses what the two might read differently, what looks back, and what can match nothing.
  /// Errors start with `source`.
  SplitPattern(std::string_view expression, const std::string& source);
  /// The expression that matches just `text`.
  static std::string quote(std::string_view text);

  /// Searches for one thread.
  class Finder {
   public:
    /// Empty if there is none. Nothing before `start` belongs to a match, whatever follows.
    struct Match {
      std::size_t start;
      std::size_t end;
    };

    explicit Finder(const SplitPattern& pattern);
    /// The first match in valid UTF-8. Unless the text `ends` here, one that more text could
    /// change is left out.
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
