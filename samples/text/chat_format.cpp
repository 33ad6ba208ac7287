#include "text/chat_format.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <nlohmann/json.hpp>

#include "text/files.h"
#include "text/template_outline.h"
#include "text/tokenizer_config.h"
#include "training/require.h"

namespace samples {
namespace {

std::string blank(const std::string& phrase) { return TemplateOutline::blank(phrase); }

/// The text of a folder's template, and the file that it is in.
std::pair<std::string, std::string> find_template(const std::filesystem::path& folder,
                                                  const nlohmann::json& config) {
  const std::filesystem::path own_file = folder / "chat_template.jinja";
  if (exists(own_file)) return {read_text(own_file), own_file};
  nlohmann::json found = config.value("chat_template", nlohmann::json());
  if (found.is_array()) {
    for (const nlohmann::json& named : config["chat_template"]) {
      if (named.contains("name") && named["name"] == "default" && named.contains("template"))
        found = named["template"];
    }
  }
  require(found.is_string(),
          "{} has no chat template: no chat_template.jinja, and no default chat_template in "
          "tokenizer_config.json",
          folder.string());
  return {found, folder / "tokenizer_config.json"};
}

/// Qwen3's template finds the user's last turn with a second loop, which `TemplateOutline` cannot
/// follow. This recognises the known versions of that loop, and replaces them by one statement.
/// Returns true for the early version, in which a tool's answer need not fill its turn.
bool replace_search_for_last_query(std::vector<Statement>& statements) {
  const auto replace = [&](const char* loop, const std::string& is_query) {
    const std::vector<Statement> search = template_statements(
        std::string("{% set ns = namespace(multi_step_tool=true,"
                    " last_query_index=messages|length - 1) %}") +
            loop + "{% if ns.multi_step_tool and message.role == 'user' and " + is_query +
            " %}{% set ns.multi_step_tool = false %}{% set ns.last_query_index = index %}"
            "{% endif %}{% endfor %}",
        "");
    const auto found = std::ranges::search(statements, search);
    if (found.empty()) return false;
    found.front() = {"set", "ns", "=", "last query"};  // a name that no template can spell
    statements.erase(found.begin() + 1, found.end());
    return true;
  };
  const char* backwards =
      "{% for message in messages[::-1] %}{% set index = (messages|length - 1) - loop.index0 %}";
  const std::string unwrapped =
      "not(message.content.startswith('<tool_response>') and"
      " message.content.endswith('</tool_response>'))";
  if (replace(backwards, unwrapped) ||
      replace(backwards, "message.content is string and " + unwrapped))
    return false;
  return replace(
      "{% for index in range(ns.last_query_index, -1, -1) %}{% set message = messages[index] %}",
      "not('<tool_response>' in message.content and '</tool_response>' in message.content)");
}

/// One combination of answers to everything that a supported template may ask about a message.
struct Situation {
  std::string first_role = "user";
  std::string role = "user";
  bool first = false;
  bool last = false;
  bool after_last_query = false;
  bool has_think_tag = false;
  bool has_field = false;  // reasoning_content
  bool has_thoughts = false;
  bool prompting = false;

  std::string content() const { return first ? "messages[0].content" : "message.content"; }
  /// The template expression from which Qwen3 takes the thoughts; empty if there are none.
  std::string thoughts(bool reads_field) const {
    if (has_field && reads_field) return "message.reasoning_content";
    if (!has_think_tag) return "";
    return content() + ".split('</think>')[0].rstrip('\n').split('<think>')[-1].lstrip('\n')";
  }
};

std::vector<Situation> all_situations() {
  std::vector<Situation> all;
  for (const std::string first_role : {"system", "user", "assistant"}) {
    for (const std::string role : {"system", "user", "assistant"}) {
      for (unsigned bits = 0; bits < 128; ++bits) {
        const auto bit = [&](unsigned place) { return (bits >> place & 1U) != 0; };
        if (role == first_role || !bit(0))
          all.push_back({first_role, role, bit(0), bit(1), bit(2), bit(3), bit(4), bit(5), bit(6)});
      }
    }
  }
  return all;
}

/// What holds for every conversation without tools.
TemplateOutline::Facts constant_facts(const nlohmann::json& config) {
  std::array<char, 32> today{};
  std::tm local{};
  const std::time_t now = std::time(nullptr);
  std::strftime(today.data(), today.size(), "%d %b %Y", localtime_r(&now, &local));
  TemplateOutline::Facts facts{{"tools", blank("none")},
                               {"documents", blank("none")},
                               {"bool(messages)", blank("true")},
                               {"message.tool_calls", blank("undefined")},
                               {"message.get('tool_calls')", blank("none")},
                               {"'tool_calls' in message", blank("false")},
                               {"strftime_now is defined", blank("true")},
                               {"strftime_now('%d %b %Y')", today.data()},
                               {"''.strip('\n')", ""}};
  for (const char* text : {"message.content", "messages[0].content", "message.reasoning_content"})
    facts[std::string(text) + " is string"] = blank("true");
  for (const char* name : {"strftime_now", "raise_exception", "namespace", "last query"})
    facts[name] = blank(name);
  // The defaults of these depend on the tokenizer's class.
  for (const char* name : {"bos_token", "eos_token", "unk_token", "pad_token"})
    facts[name] = blank(name);
  for (const auto& entry : config.items()) {
    if (!entry.key().ends_with("_token")) continue;
    const std::string text = token_text(entry.value());
    facts[entry.key()] = text.empty() ? blank("undefined") : text;
  }
  return facts;
}

/// Guesses a format from a template's outlines in a few situations, and then checks that the format
/// matches the outline in every situation.
class Recogniser {
 public:
  Recogniser(const std::string& text, const std::string& file, const nlohmann::json& config)
      : refusal_(fmt::format("the chat template in {} is neither ChatML nor Llama 3's", file)),
        statements_(template_statements(text, refusal_)),
        facts_(constant_facts(config)),
        tool_answers_anywhere_(replace_search_for_last_query(statements_)) {}

  ChatFormat format() const {
    ChatFormat format = guess();
    format.tool_answers_anywhere = tool_answers_anywhere_;
    using enum ChatFormat::Thoughts;
    for (const ChatFormat::Thoughts thoughts : {untouched, only_latest_or_field, only_latest}) {
      format.thoughts = thoughts;
      const auto fits_in = [&](const Situation& situation) { return fits(format, situation); };
      if (std::ranges::all_of(all_situations(), fits_in)) return format;
    }
    throw sg::Error(refusal_ + ": it writes some turns in another way");
  }

 private:
  TemplateOutline outline(const Situation& situation) const {
    const auto flag = [](bool holds) { return blank(holds ? "true" : "false"); };
    TemplateOutline::Facts facts = facts_;
    facts.insert({{"messages[0].role", situation.first_role},
                  {"message.role", situation.role},
                  {"message.content", blank(situation.content())},
                  {"loop.first", flag(situation.first)},
                  {"loop.index0==0", flag(situation.first)},
                  {"loop.index==1", flag(situation.first)},
                  {"loop.index0>0", flag(!situation.first)},
                  {"loop.last", flag(situation.last)},
                  {"loop.index0>last query.last_query_index", flag(situation.after_last_query)},
                  {"'</think>' in " + situation.content(), flag(situation.has_think_tag)},
                  {"bool(" + situation.thoughts(true) + ")", flag(situation.has_thoughts)},
                  {"bool(" + situation.thoughts(false) + ")", flag(situation.has_thoughts)},
                  {"add_generation_prompt", flag(situation.prompting)}});
    if (!situation.has_field) facts["message.reasoning_content"] = blank("undefined");
    return {statements_, std::move(facts), refusal_};
  }

  /// A turn, with all that precedes it if it is the first, and all that follows if it is the last.
  std::string written(const Situation& situation) const {
    const TemplateOutline parts = outline(situation);
    return (situation.first ? parts.before : "") +
           (situation.first && parts.skips_first ? "" : parts.turn) +
           (situation.last ? parts.after : "");
  }

  ChatFormat guess() const {
    const std::string turn = written({});
    ChatFormat format;
    if (turn.starts_with("<|im_start|>")) {
      format.open = "<|im_start|>";
      format.close = format.after_end = "\n";
      format.end = "<|im_end|>";
    } else {
      format.open = "<|start_header_id|>";
      format.close = "<|end_header_id|>\n\n";
      format.end = "<|eot_id|>";
    }
    format.trims = turn.find(blank("message.content|trim")) != std::string::npos;
    const auto ending = [&](bool prompting) {
      return written({.last = true, .prompting = prompting}).erase(0, turn.size());
    };
    format.ending = ending(false);
    format.prompt = ending(true);
    const auto lead = [&](const std::string& role, const std::string& header) {
      const Situation first{role, role, true};
      const std::string text = written(first);
      return text.substr(0, text.rfind(header + words(format, first)));
    };
    format.before_system = lead("system", "");
    format.without_system = lead("user", format.header("user"));
    require(turn == format.header("user") + words(format, {}) + format.end + format.after_end,
            "{}: it writes a user's turn in another way", refusal_);
    require(!TemplateOutline::has_blanks(format.before_system + format.without_system) &&
                format.before_system.find(format.header("system")) != std::string::npos,
            "{}: it writes the system's or the first message in another way, or with a token that "
            "is not set",
            refusal_);
    require(!TemplateOutline::has_blanks(format.prompt + format.ending) &&
                (format.ending.empty() || format.ending == format.header("assistant")) &&
                (format.prompt.empty() || format.prompt.starts_with(format.header("assistant"))),
            "{}: it ends in another way", refusal_);
    return format;
  }

  /// The outline of what stands between a turn's header and its end mark. `ChatTemplate::turns`
  /// applies the same rules to real messages.
  static std::string words(const ChatFormat& format, const Situation& situation) {
    std::string content = situation.content();
    if (situation.role != "assistant" || format.thoughts == ChatFormat::Thoughts::untouched)
      return blank(format.trims ? content + "|trim" : content);
    const bool reads_field = format.thoughts == ChatFormat::Thoughts::only_latest_or_field;
    const std::string thoughts = situation.thoughts(reads_field);
    if (thoughts.starts_with(content)) content += ".split('</think>')[-1].lstrip('\n')";
    if (!situation.after_last_query ||
        (!situation.last && (thoughts.empty() || !situation.has_thoughts)))
      return blank(content);
    return "<think>\n" + (thoughts.empty() ? "" : blank(thoughts + ".strip('\n')")) +
           "\n</think>\n\n" + blank(content + ".lstrip('\n')");
  }

  bool fits(const ChatFormat& format, const Situation& situation) const {
    std::string start = format.header(situation.role);
    if (situation.first)
      start = situation.role == "system" ? format.before_system : format.without_system + start;
    const std::string& ending = situation.prompting ? format.prompt : format.ending;
    return written(situation) == start + words(format, situation) + format.end + format.after_end +
                                     (situation.last ? ending : "");
  }

  std::string refusal_;
  std::vector<Statement> statements_;
  TemplateOutline::Facts facts_;
  bool tool_answers_anywhere_;
};

}  // namespace

ChatFormat ChatFormat::read(const std::filesystem::path& folder) {
  const nlohmann::json config = read_tokenizer_config(folder);
  const auto [text, file] = find_template(folder, config);
  return Recogniser(text, file, config).format();
}

}  // namespace samples
