#include "text/template_statements.h"

#include <algorithm>
#include <cctype>

#include "text/unicode.h"
#include "training/require.h"

namespace samples {
namespace {

bool is_name_letter(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

/// Takes a string off the start of `text`.
std::string take_string(std::string_view& text, const std::string& source) {
  constexpr std::string_view escapes = "ntr\\'\"";
  constexpr std::string_view escaped = "\n\t\r\\'\"";
  std::string word = "'";
  std::size_t at = 1;
  for (; at + 1 < text.size() && text[at] != text[0]; ++at) {
    if (text[at] != '\\') {
      word += text[at];
      continue;
    }
    const std::size_t kind = escapes.find(text[++at]);
    require(kind != std::string_view::npos, "{}: it has an unknown escape in a string", source);
    word += escaped[kind];
  }
  text.remove_prefix(std::min(at + 1, text.size()));
  return word;
}

/// Takes words off the start of `text`, up to the mark that closes the tag.
void take_words(std::string_view& text, std::string_view close, Statement& words,
                const std::string& source) {
  for (text = trim_start(text); !text.starts_with(close); text = trim_start(text)) {
    require(!text.empty(), "{}: a tag is not closed", source);
    if ((text[0] == '-' || text[0] == '+') && text.substr(1).starts_with(close)) return;
    if (text[0] == '\'' || text[0] == '"') {
      words.push_back(take_string(text, source));
      continue;
    }
    std::size_t length = std::ranges::find_if_not(text, is_name_letter) - text.begin();
    if (length == 0) length = text.starts_with("==") || text.starts_with("!=") ? 2 : 1;
    require(static_cast<unsigned char>(text[0]) < 0x80, "{}: a tag has an unknown letter", source);
    words.emplace_back(text.substr(0, length));
    text.remove_prefix(length);
    if (words.size() < 4 || words.back() != "]") continue;
    const auto key = words.end() - 2;
    if (key[-1] == "[" && key[-2] != "in" && key->size() > 1 && key->front() == '\'' &&
        std::all_of(key->begin() + 1, key->end(), is_name_letter)) {
      key[-1] = ".";
      key->erase(0, 1);
      words.pop_back();
    }
  }
}

}  // namespace

// transformers has Jinja drop the indentation before a block's tag, and the line end after it.
std::vector<Statement> template_statements(std::string text, const std::string& source) {
  require(valid_utf8_length(text) == text.size(), "{}: it is not valid UTF-8", source);
  for (std::size_t at = text.find('\r'); at != std::string::npos; at = text.find('\r', at))
    text.replace(at, text[at + 1] == '\n' ? 2 : 1, "\n");
  if (text.ends_with('\n')) text.pop_back();
  std::vector<Statement> statements;
  for (std::string_view rest = text; !rest.empty();) {
    const bool at_line_start =
        rest.size() == text.size() || text[text.size() - rest.size() - 1] == '\n';
    std::string_view plain =
        rest.substr(0, std::min({rest.find("{{"), rest.find("{%"), rest.find("{#")}));
    rest.remove_prefix(plain.size());
    const std::string_view open = rest.substr(0, 2);
    rest.remove_prefix(open.size());
    const std::size_t last_line = plain.rfind('\n') + 1;
    if (rest.starts_with('-')) {
      plain = trim_end(plain, is_python_space);
    } else if (!open.empty() && open != "{{" && !rest.starts_with('+') &&
               (last_line > 0 || at_line_start) &&
               trim_end(plain.substr(last_line), is_python_space).empty()) {
      plain = plain.substr(0, last_line);
    }
    if (!plain.empty()) statements.push_back({"print", std::string("'").append(plain)});
    if (open.empty()) break;

    if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
    Statement words = open == "{{" ? Statement{"print"} : Statement();
    if (open == "{#") {
      const std::size_t close = rest.find("#}");
      require(close != std::string_view::npos, "{}: a comment is not closed", source);
      rest.remove_prefix(close > 0 && (rest[close - 1] == '-' || rest[close - 1] == '+') ? close - 1
                                                                                         : close);
    } else {
      take_words(rest, open == "{{" ? "}}" : "%}", words, source);
    }
    const char sign = rest[0];
    rest.remove_prefix(sign == '-' || sign == '+' ? 3 : 2);
    if (sign == '-') rest = trim_start(rest, is_python_space);
    if (open != "{{" && sign != '+' && rest.starts_with('\n')) rest.remove_prefix(1);
    if (!words.empty()) statements.push_back(std::move(words));
  }
  return statements;
}

}  // namespace samples
