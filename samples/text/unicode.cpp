#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <vector>

namespace samples {
namespace {

struct Letter {
  std::int32_t code = 0;
  std::ptrdiff_t length = 0;  // negative if it is not UTF-8
};

Letter letter_at(std::string_view text, std::size_t at) {
  Letter letter;
  letter.length = utf8proc_iterate(reinterpret_cast<const std::uint8_t*>(text.data()) + at,
                                   std::ssize(text) - at, &letter.code);
  return letter;
}

/// Letters that NFC must leave unchanged, and across which it must not combine or reorder others.
/// All but one are newer than Unicode 9. That one is U+11A7, which utf8proc drops after a Hangul
/// syllable.
bool is_left_alone(std::int32_t code) {
  using Range = std::pair<std::int32_t, std::int32_t>;
  static constexpr auto ranges = std::to_array<Range>(
      {{0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
       {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},
       {0x1715, 0x1715},   {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
       {0x105C0, 0x105FF}, {0x10D00, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
       {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x11BFF}, {0x11D00, 0x11FFF},
       {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1E030, 0x1E7FF}});
  const auto range = std::ranges::lower_bound(ranges, code, {}, &Range::second);
  return range != ranges.end() && range->first <= code;
}

int combining_class(std::int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// Sorts marks by combining class, and keeps the order within a class. utf8proc's own sort takes
/// quadratic time.
void sort_marks(std::span<std::int32_t> marks) {
  if (marks.size() < 2) return;
  std::map<int, std::vector<std::int32_t>> by_class;
  for (const std::int32_t mark : marks) by_class[combining_class(mark)].push_back(mark);
  for (auto next = marks.begin(); const auto& group : by_class)
    next = std::ranges::copy(group.second, next).out;
}

/// Composes the decomposed `codes` into NFC, appends them to `text`, and clears `codes`.
void compose_into(std::string& text, std::vector<std::int32_t>& codes) {
  if (codes.empty()) return;
  for (auto mark = codes.begin(); mark != codes.end();) {
    const auto end = std::find_if_not(mark, codes.end(), combining_class);
    sort_marks({mark, end});
    mark = end == codes.end() ? end : end + 1;
  }
  codes.push_back(0);  // room for the terminator that utf8proc writes
  const std::ptrdiff_t bytes =
      utf8proc_reencode(codes.data(), std::ssize(codes) - 1,
                        static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
  text.append(reinterpret_cast<const char*>(codes.data()), bytes);
  codes.clear();
}

/// The first byte of U+0300. No letter below it changes, or joins the one before.
constexpr unsigned char first_mark_byte = 0xCC;

}  // namespace

std::size_t valid_utf8_length(std::string_view text) {
  std::size_t at = 0;
  while (at < text.size()) {
    const std::ptrdiff_t length =
        static_cast<unsigned char>(text[at]) < 0x80 ? 1 : letter_at(text, at).length;
    if (length < 0) break;
    at += length;
  }
  return at;
}

std::size_t letter_start(std::string_view text, std::size_t at) {
  while (at < text.size() && (static_cast<unsigned char>(text[at]) & 0xC0U) == 0x80) --at;
  return at;
}

bool is_space(char32_t letter) {
  const utf8proc_category_t category = utf8proc_category(static_cast<std::int32_t>(letter));
  return (letter >= '\t' && letter <= '\r') || letter == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
         category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

bool is_python_space(char32_t letter) {
  return is_space(letter) || (letter >= 0x1C && letter < ' ');
}

std::string_view trim_start(std::string_view text, bool (*goes)(char32_t)) {
  while (!text.empty() && goes(letter_at(text, 0).code))
    text.remove_prefix(letter_at(text, 0).length);
  return text;
}

std::string_view trim_end(std::string_view text, bool (*goes)(char32_t)) {
  while (!text.empty()) {
    const std::size_t last = letter_start(text, text.size() - 1);
    if (!goes(letter_at(text, last).code)) break;
    text = text.substr(0, last);
  }
  return text;
}

std::string to_nfc(std::string_view text) {
  const auto may_change = [](unsigned char byte) { return byte >= first_mark_byte; };
  std::string normal;
  normal.reserve(text.size());
  std::vector<std::int32_t> codes;
  while (!text.empty()) {
    const std::size_t mark = std::ranges::find_if(text, may_change) - text.begin();
    if (mark == text.size()) return normal.append(text);
    // The letter that the mark may join.
    std::size_t at = mark == 0 ? 0 : letter_start(text, mark - 1);
    normal += text.substr(0, at);
    do {
      const Letter letter = letter_at(text, at);
      if (is_left_alone(letter.code)) {
        compose_into(normal, codes);
        normal += text.substr(at, letter.length);
      } else {
        std::array<std::int32_t, 4> parts{};
        const std::ptrdiff_t count = utf8proc_decompose_char(
            letter.code, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
        codes.insert(codes.end(), parts.begin(), parts.begin() + count);
      }
      at += letter.length;
    } while (at < text.size() && may_change(text[at]));
    compose_into(normal, codes);
    text.remove_prefix(at);
  }
  return normal;
}

// Only marks and Hangul's vowels and finals join, or change places with, what comes before.
std::size_t last_nfc_boundary(std::string_view text) {
  for (std::size_t at = text.size(); at > 0;) {
    at = letter_start(text, at - 1);
    const std::int32_t code = letter_at(text, at).code;
    if (utf8proc_category_string(code)[0] != 'M' && (code < 0x1160 || code > 0x11FF)) return at;
  }
  return 0;
}

}  // namespace samples
