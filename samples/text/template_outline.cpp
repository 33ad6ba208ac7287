#include "text/template_outline.h"

#include <algorithm>
#include <cctype>
#include <span>

#include "text/unicode.h"
#include "training/require.h"

namespace samples {
namespace {

using Phrase = std::span<const std::string>;

// These bytes enclose a blank. They never occur in UTF-8, so no real text looks like a blank.
constexpr char blank_start = '\xFE';
constexpr char blank_end = '\xFF';

std::string truth(bool holds) { return TemplateOutline::blank(holds ? "true" : "false"); }

/// How a value is spelt within a longer phrase.
std::string spelling(const std::string& value) {
  const bool one_blank = value.rfind(blank_start) == 0 && value.back() == blank_end;
  return one_blank ? value.substr(1, value.size() - 2) : "'" + value + "'";
}

std::string spelling(Phrase phrase) {
  std::string text;
  for (const std::string& word : phrase) text += word[0] == '\'' ? word + "'" : word;
  return text;
}

/// The index of the first `word` outside brackets, or the phrase's size if there is none.
std::size_t find_word(Phrase phrase, std::string_view word) {
  int depth = 0;
  for (std::size_t at = 0; at < phrase.size(); ++at) {
    if (phrase[at] == ")" || phrase[at] == "]") --depth;
    if (depth == 0 && phrase[at] == word) return at;
    if (phrase[at] == "(" || phrase[at] == "[") ++depth;
  }
  return phrase.size();
}

/// Evaluates phrases as far as the facts allow. An unknown value becomes a blank.
class Phrases {
 public:
  Phrases(TemplateOutline::Facts facts, const std::string& source)
      : facts_(std::move(facts)), source_(source) {}

  void expect(bool known, Phrase phrase) const {
    if (known) return;
    std::string words;
    for (const std::string& word : phrase) words += " " + spelling(std::span(&word, 1));
    require(false, "{}: it has{}", source_, words);
  }

  void define(const std::string& name, const std::string& value) { facts_[name] = value; }
  const TemplateOutline::Facts& facts() const { return facts_; }

  bool holds(Phrase phrase) const {
    const std::string value = value_of(phrase);
    if (!TemplateOutline::has_blanks(value)) return !value.empty();
    const std::string name = spelling(value);
    if (name == "false" || name == "none" || name == "undefined") return false;
    const std::string answer = name == "true" ? value : look_up("bool(" + name + ")");
    expect(answer == truth(true) || answer == truth(false), phrase);
    return answer == truth(true);
  }

  std::string value_of(Phrase phrase) const {
    expect(!phrase.empty() && phrase.size() < 500, phrase);
    Phrase left;
    Phrase right;
    const auto splits_at = [&](std::string_view word) {
      const std::size_t at = find_word(phrase, word);
      if (at == phrase.size()) return false;
      left = phrase.first(at);
      right = phrase.subspan(at + 1);
      return true;
    };
    if (splits_at("if")) {
      const std::size_t other = find_word(right, "else");
      if (holds(right.first(other))) return value_of(left);
      return other == right.size() ? look_up("undefined") : value_of(right.subspan(other + 1));
    }
    if (splits_at("or")) return value_of(holds(left) ? left : right);
    if (splits_at("and")) return value_of(holds(left) ? right : left);
    if (phrase[0] == "not") return truth(!holds(phrase.subspan(1)));
    if (splits_at("==")) return equals(value_of(left), value_of(right));
    if (splits_at("!=")) return opposite(equals(value_of(left), value_of(right)));
    if (splits_at("in")) {
      const bool negated = !left.empty() && left.back() == "not";
      const std::string found = is_in(value_of(left.first(left.size() - negated)), right);
      return negated ? opposite(found) : found;
    }
    if (splits_at("+") || splits_at("~")) return value_of(left) + value_of(right);
    if (splits_at("is")) {
      const bool negated = !right.empty() && right[0] == "not";
      const std::string passed = passes(value_of(left), spelling(right.subspan(negated)));
      return negated ? opposite(passed) : passed;
    }
    return chain(phrase);
  }

 private:
  std::string look_up(const std::string& phrase) const {
    const auto fact = facts_.find(phrase);
    return fact == facts_.end() ? TemplateOutline::blank(phrase) : fact->second;
  }

  std::string opposite(const std::string& value) const {
    if (value == truth(true) || value == truth(false)) return truth(value == truth(false));
    return look_up("not " + spelling(value));
  }

  std::string equals(const std::string& left, const std::string& right) const {
    if (!TemplateOutline::has_blanks(left + right)) return truth(left == right);
    return look_up(spelling(left) + "==" + spelling(right));
  }

  std::string is_in(const std::string& value, Phrase list) const {
    if (TemplateOutline::has_blanks(value) || list.size() < 2 || list[0] != "[")
      return look_up(spelling(value) + " in " + spelling(value_of(list)));
    for (std::size_t at = 1; at < list.size(); at += 2)
      expect(list[at][0] == '\'' && at + 1 < list.size() &&
                 list[at + 1] == (at + 2 == list.size() ? "]" : ","),
             list);
    return truth(std::ranges::count(list, "'" + value) > 0);
  }

  std::string passes(const std::string& value, const std::string& test) const {
    const std::string name = spelling(value);
    const bool is_text =
        !TemplateOutline::has_blanks(value) || facts_.contains(name + " is string");
    const bool is_constant =
        name == "true" || name == "false" || name == "none" || name == "undefined";
    if (is_text || is_constant) {
      if (test == "defined") return truth(name != "undefined");
      if (test == "string") return truth(is_text);
      if (test == "none" || test == "undefined" || test == "true" || test == "false")
        return truth(name == test);
    }
    return look_up(name + " is " + test);
  }

  /// Evaluates a name, a string or a bracket, with the attributes, indices, calls and filters that
  /// follow it.
  std::string chain(Phrase phrase) const {
    std::size_t length = 1;
    std::string value;
    if (phrase[0] == "(") {
      length = find_word(phrase, ")") + 1;
      expect(length <= phrase.size(), phrase);
      value = value_of(phrase.subspan(1, length - 2));
    } else if (phrase[0][0] == '\'') {
      value = phrase[0].substr(1);
    } else {
      const bool is_name = std::isalpha(static_cast<unsigned char>(phrase[0][0])) != 0;
      value = look_up(is_name && !facts_.contains(phrase[0]) ? "undefined" : phrase[0]);
    }
    for (Phrase rest = phrase.subspan(length); !rest.empty(); rest = rest.subspan(length)) {
      length = rest[0] == "[" ? find_word(rest, "]") + 1 : rest[0] == "(" ? 0 : 2;
      if (length < rest.size() && rest[length] == "(")
        length += find_word(rest.subspan(length), ")") + 1;
      expect(length <= rest.size(), phrase);
      std::string step = spelling(rest.first(length));
      if (step == ".strip()") step = "|trim";
      if (rest[0] == ">") {
        length = rest.size();
        step = ">" + spelling(value_of(rest.subspan(1)));
      }
      value = step == "|trim" && !TemplateOutline::has_blanks(value)
                  ? std::string(trim_end(trim_start(value, is_python_space), is_python_space))
                  : look_up(spelling(value) + step);
    }
    return value;
  }

  TemplateOutline::Facts facts_;
  const std::string& source_;
};

/// Follows the branches of nested `if` statements.
class Branches {
 public:
  bool chosen() const { return open_.empty() || open_.back() == State::chosen; }
  std::size_t depth() const { return open_.size(); }

  /// Returns false if the statement is not part of an `if`.
  bool follow(const Statement& statement, const Phrases& phrases) {
    const std::string& kind = statement[0];
    if (kind == "if") {
      open_.push_back(chosen() ? State::waiting : State::over);
    } else if (kind != "elif" && kind != "else" && kind != "endif") {
      return false;
    }
    phrases.expect(!open_.empty(), statement);
    if (kind == "endif") {
      open_.pop_back();
    } else if (open_.back() != State::waiting) {
      open_.back() = State::over;
    } else if (kind == "else" || phrases.holds(Phrase(statement).subspan(1))) {
      open_.back() = State::chosen;
    }
    return true;
  }

 private:
  enum class State : std::uint8_t { waiting, chosen, over };

  std::vector<State> open_;
};

}  // namespace

std::string TemplateOutline::blank(std::string_view phrase) {
  return blank_start + std::string(phrase) + blank_end;
}

bool TemplateOutline::has_blanks(std::string_view text) {
  return text.find(blank_start) != std::string_view::npos;
}

TemplateOutline::TemplateOutline(const std::vector<Statement>& statements, Facts facts,
                                 const std::string& source) {
  for (const char* name : {"true", "false", "none", "messages"}) facts[name] = blank(name);
  facts.insert({{"True", blank("true")}, {"False", blank("false")}, {"None", blank("none")}});
  std::vector<Phrases> scopes{{std::move(facts), source}};  // a loop's variables end with it
  Branches branches;
  std::size_t depth_of_loop = 0;
  std::string* written = &before;
  for (const Statement& statement : statements) {
    Phrases& phrases = scopes.back();
    // Jinja also allows an `else` that belongs to the loop. That kind is refused.
    phrases.expect(statement[0] != "else" || written != &turn || branches.depth() > depth_of_loop,
                   statement);
    if (branches.follow(statement, phrases) || !branches.chosen()) continue;
    const std::string& kind = statement[0];
    const Phrase rest = Phrase(statement).subspan(1);
    if (kind == "print") {
      const std::string value = phrases.value_of(rest);
      if (value != blank("undefined")) *written += value;
    } else if (kind == "set" && rest.size() > 2 && rest[1] == "=") {
      const std::string value = phrases.value_of(rest.subspan(2));
      phrases.expect(value.size() < 1U << 20U, statement);
      phrases.define(rest[0], value);
    } else if (kind == "for" && written == &before && rest.size() > 2 && rest[1] == "in") {
      const std::string list = phrases.value_of(rest.subspan(2));
      skips_first = list == blank("messages[1:]");
      phrases.expect(
          (skips_first || list == blank("messages")) && find_word(rest, "if") == rest.size(),
          statement);
      scopes.emplace_back(phrases.facts(), source);
      scopes.back().define(rest[0], blank("message"));
      scopes.back().define("loop", blank(skips_first ? "later_loop" : "loop"));
      depth_of_loop = branches.depth();
      written = &turn;
    } else if (kind == "endfor" && written == &turn) {
      scopes.pop_back();
      written = &after;
    } else {
      phrases.expect(kind == "generation" || kind == "endgeneration", statement);
    }
  }
  require(written == &after && branches.depth() == 0, "{}: it has no whole loop over the messages",
          source);
}

}  // namespace samples
