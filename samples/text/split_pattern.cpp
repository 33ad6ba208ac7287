#include "text/split_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <optional>
#include <ranges>

#include "training/require.h"

namespace samples {
namespace {

/// What to write inside [...] to match a Unicode category. Oniguruma knows Unicode 16 and PCRE2
/// 10.42 only 14, so the newer letters are listed one by one.
std::optional<std::string> category_members(std::string_view name) {
  static const std::map<std::string_view, std::string_view> added_since_14{
      {"Lu", "1C89 A7CB-A7CC A7DA A7DC 10D50-10D65"},
      {"Ll", "1C8A A7CD A7DB 10D70-10D85 1DF25-1DF2A"},
      {"Lt", ""},
      {"Lm", "10D4E 10D6F 16D40-16D42 16D6B-16D6C 1E030-1E06D 1E4EB"},
      {"Lo",
       "105C0-105F3 10D4A-10D4D 10D4F 10EC2-10EC4 1123F-11240 11380-11389 1138B 1138E 11390-113B5 "
       "113B7 113D1 113D3 11BC0-11BE0 11F02 11F04-11F10 11F12-11F33 1342F 13441-13446 13460-143FA "
       "16100-1611D 16D43-16D6A 18CFF 1B132 1B155 1E4D0-1E4EA 1E5D0-1E5ED 1E5F0 2B739 2EBF0-2EE5D "
       "31350-323AF"},
      {"M",
       "897 CF3 ECE 10D69-10D6D 10EFC-10EFF 11241 113B8-113C0 113C2 113C5 113C7-113CA 113CC-113D0 "
       "113D2 113E1-113E2 11F00-11F01 11F03 11F34-11F3A 11F3E-11F42 11F5A 13440 13447-13455 "
       "1611E-1612F 1E08F 1E4EC-1E4EF 1E5EE-1E5EF"},
      {"Nd",
       "10D40-10D49 116D0-116E3 11BF0-11BF9 11F50-11F59 16130-16139 16D70-16D79 1CCF0-1CCF9 "
       "1E4F0-1E4F9 1E5F1-1E5FA"},
      {"No", "1D2C0-1D2D3"},
      {"P",
       "1B4E-1B4F 1B7F 10D6E 113D4-113D5 113D7-113D8 11B00-11B09 11BE1 11F43-11F4F 16D6D-16D6F "
       "1E5FF"},
      {"S",
       "2427-2429 2FFC-2FFF 31E4-31E5 31EF 10D8E-10D8F 1CC00-1CCEF 1CD00-1CEB3 1F6DC 1F774-1F776 "
       "1F77B-1F77F 1F7D9 1F8B2-1F8BB 1F8C0-1F8C1 1FA75-1FA77 1FA87-1FA89 1FA8F 1FAAD-1FAAF "
       "1FABB-1FABF 1FAC6 1FACE-1FACF 1FADA-1FADC 1FADF 1FAE8-1FAE9 1FAF7-1FAF8 1FBCB-1FBEF"},
      {"Z", ""}};
  if (name != "L" && name != "N" && !added_since_14.contains(name)) return std::nullopt;
  std::string members;
  for (const auto& [category, ranges] : added_since_14) {
    if (!category.starts_with(name) || ranges.empty()) continue;
    members += "\\x{";
    for (const char letter : ranges)
      members += letter == ' ' ? "}\\x{" : letter == '-' ? "}-\\x{" : std::string(1, letter);
    members += '}';
  }
  return fmt::format("{}\\p{{{}}}", members, name);
}

/// Rewrites an expression of Oniguruma's for PCRE2, one item at a time.
class Respelling {
 public:
  Respelling(std::string_view expression, const std::string& source)
      : rest_(expression), source_(source) {}

  std::string result() {
    std::string spelt;
    while (!rest_.empty()) spelt += rest_[0] == '\\' ? escape() : in_class_ ? member() : item();
    return spelt;
  }

 private:
  void expect(bool supported) const {
    require(supported, "{} is not supported, at '{}'", source_, rest_);
  }
  std::string take(std::size_t length) {
    const std::string taken(rest_.substr(0, length));
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::string take_through(char last) {
    expect(rest_.find(last) != std::string_view::npos);
    return take(rest_.find(last) + 1);
  }
  std::string replace(std::size_t length, const std::string& replacement) {
    take(length);
    return replacement;
  }

  std::string any_of(std::size_t length, const std::optional<std::string>& members, bool negated) {
    expect(members && !(negated && in_class_));
    return replace(length, in_class_ ? *members : (negated ? "[^" : "[") + *members + "]");
  }

  std::string escape() {
    expect(rest_.size() > 1);
    const auto kind = static_cast<unsigned char>(rest_[1]);
    const bool negated = std::isupper(kind) != 0;
    // PCRE2's own \s also takes U+180E.
    if (kind == 's' || kind == 'S') return any_of(2, R"(\t-\r\x85\p{Z})", negated);
    if (kind == 'd' || kind == 'D') return any_of(2, category_members("Nd"), negated);
    if ((kind == 'p' || kind == 'P') && rest_.substr(2).starts_with('{')) {
      const std::size_t close = rest_.find('}');
      expect(close != std::string_view::npos);
      return any_of(close + 1, category_members(rest_.substr(3, close - 3)), negated);
    }
    if (rest_.starts_with("\\x{")) return take_through('}');
    if (kind == 'u') return "\\x{" + take(6).substr(2) + "}";
    expect(std::isalnum(kind) == 0 || std::string_view("tnrf").find(kind) != std::string::npos);
    return take(2);
  }

  std::string member() {
    expect(rest_[0] != '[' && !rest_.starts_with("&&"));
    in_class_ = rest_[0] != ']';
    return take(1);
  }

  /// Takes a (?i:...) group. When it ignores case, Oniguruma can match a pair of letters with one
  /// letter, as "ss" with "ß". PCRE2 cannot, so such pairs are refused.
  std::string caseless_group() {
    std::string body(rest_.substr(4, rest_.find(')') - 4));
    for (char& letter : body) letter = std::tolower(static_cast<unsigned char>(letter));
    expect(body.find_first_not_of("abcdefghijklmnopqrstuvwxyz'|[]") == std::string::npos);
    for (const char* pair : {"ss", "st", "ff", "fi", "fl"})
      expect(body.find(pair) == std::string::npos);
    return take_through(')');
  }

  std::string item() {
    expect(rest_[0] != '^' && !rest_.starts_with("(*") && !rest_.starts_with("{,") &&
           !rest_.starts_with("}+") && !rest_.starts_with("}?") && !rest_.starts_with("[]") &&
           !rest_.starts_with("[^]"));
    if (rest_.starts_with("(?i:")) return caseless_group();
    if (rest_.starts_with("(?")) expect(rest_.find_first_of(":=!>") == 2);
    if (rest_[0] == '.') return replace(1, R"([^\n])");
    if (rest_[0] == '$') return replace(1, R"((?=\n|\z))");
    in_class_ = rest_[0] == '[';
    return take(1);
  }

  std::string_view rest_;
  const std::string& source_;
  bool in_class_ = false;
};

std::string pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

SplitPattern::SplitPattern(std::string_view expression, const std::string& source)
    : limits_(pcre2_match_context_create(nullptr), pcre2_match_context_free) {
  const std::string spelt = Respelling(expression, source).result();
  int error = 0;
  PCRE2_SIZE where = 0;
  code_ = {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(spelt.c_str()), spelt.size(), PCRE2_UTF,
                         &error, &where, nullptr),
           pcre2_code_free};
  require(code_ != nullptr, "{} is not supported: {}", source, pcre2_message(error));
  std::uint32_t matches_nothing = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &matches_nothing);
  require(matches_nothing == 0, "{} is not supported, since it can match an empty text", source);
  // If the JIT compiler fails, PCRE2 interprets the pattern instead.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE | PCRE2_JIT_PARTIAL_HARD);
  pcre2_set_match_limit(limits_.get(), std::numeric_limits<std::uint32_t>::max());
}

std::string SplitPattern::quote(std::string_view text) {
  std::string quoted;
  for (const char letter : text) {
    if (std::ispunct(static_cast<unsigned char>(letter)) != 0) quoted += '\\';
    quoted += letter;
  }
  return quoted;
}

SplitPattern::Finder::Finder(const SplitPattern& pattern)
    : pattern_(pattern), found_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free) {}

// In a hard partial search, PCRE2 reports a match only if it never looked at the end of the text.
SplitPattern::Finder::Match SplitPattern::Finder::find(std::string_view text, bool ends) {
  const auto search = [&](std::uint32_t options) {
    return pcre2_match(pattern_.code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                       0, options | PCRE2_NO_UTF_CHECK | (ends ? 0 : PCRE2_PARTIAL_HARD),
                       found_.get(), pattern_.limits_.get());
  };
  int status = search(0);
  if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(PCRE2_NO_JIT);
  if (status == PCRE2_ERROR_NOMATCH) return {text.size(), text.size()};
  const PCRE2_SIZE* span = pcre2_get_ovector_pointer(found_.get());
  if (status == PCRE2_ERROR_PARTIAL) return {span[0], span[0]};
  if (status < 0) require(false, "the tokenizer's split pattern failed: {}", pcre2_message(status));
  return {span[0], span[1]};
}

}  // namespace samples
