#include "text/chat_template.h"

#include <algorithm>

#include "text/unicode.h"
#include "training/require.h"

namespace samples {
namespace {

bool is_line_feed(char32_t letter) { return letter == '\n'; }

std::string_view after_last(std::string_view text, std::string_view mark) {
  const std::size_t at = text.rfind(mark);
  return at == std::string_view::npos ? text : text.substr(at + mark.size());
}

bool is_tool_answer(const std::string& text, bool anywhere) {
  constexpr std::string_view start = "<tool_response>";
  constexpr std::string_view end = "</tool_response>";
  if (!anywhere) return text.starts_with(start) && text.ends_with(end);
  return text.find(start) != std::string::npos && text.find(end) != std::string::npos;
}

/// The index of the user's last message that is not a tool's answer, or else of the last message.
std::size_t last_query(const std::vector<Message>& messages, const ChatFormat& format) {
  for (std::size_t i = messages.size(); i-- > 0;) {
    if (messages[i].role == "user" &&
        !is_tool_answer(messages[i].content, format.tool_answers_anywhere))
      return i;
  }
  return messages.size() - 1;
}

/// An assistant's words by Qwen3's rules.
std::string with_latest_thoughts(const Message& message, bool reads_field, bool after_last_query,
                                 bool last) {
  std::string_view answer = message.content;
  std::string_view thoughts;
  if (reads_field && message.reasoning) {
    thoughts = *message.reasoning;
  } else if (const std::size_t end = answer.find("</think>"); end != std::string_view::npos) {
    thoughts = trim_start(after_last(trim_end(answer.substr(0, end), is_line_feed), "<think>"),
                          is_line_feed);
    answer = trim_start(after_last(answer, "</think>"), is_line_feed);
  }
  if (!after_last_query || (!last && thoughts.empty())) return std::string(answer);
  return fmt::format("<think>\n{}\n</think>\n\n{}",
                     trim_end(trim_start(thoughts, is_line_feed), is_line_feed),
                     trim_start(answer, is_line_feed));
}

}  // namespace

ChatTemplate::ChatTemplate(const std::filesystem::path& folder, const Tokenizer& tokenizer)
    : format_(ChatFormat::read(folder)), tokenizer_(tokenizer) {
  for (const std::string& mark : {format_.open, format_.end})
    require(tokenizer.mark(mark).has_value(),
            "the chat template of {} needs {} as an added token, without lstrip or rstrip",
            folder.string(), mark);
  end_of_turn_ = *tokenizer.mark(format_.end);
}

// The text of each turn. The first turn includes whatever the template writes before it.
std::vector<std::string> ChatTemplate::turns(const std::vector<Message>& messages) const {
  using enum ChatFormat::Thoughts;
  const std::size_t query = last_query(messages, format_);
  std::vector<std::string> turns;
  for (std::size_t i = 0; const Message& message : messages) {
    std::string turn = format_.header(message.role);
    if (i == 0)
      turn = message.role == "system" ? format_.before_system : format_.without_system + turn;
    if (message.role == "assistant" && format_.thoughts != untouched) {
      turn += with_latest_thoughts(message, format_.thoughts == only_latest_or_field, i > query,
                                   i + 1 == messages.size());
    } else if (format_.trims) {
      turn += trim_end(trim_start(message.content, is_python_space), is_python_space);
    } else {
      turn += message.content;
    }
    turns.push_back(turn + format_.end + format_.after_end);
    ++i;
  }
  return turns;
}

std::vector<std::int32_t> ChatTemplate::prompt(const std::string& user_text) const {
  const std::size_t valid = valid_utf8_length(user_text);
  require(valid == user_text.size(), "the prompt is not valid UTF-8 near byte {}", valid);
  require(!format_.prompt.empty(), "the chat template has no add_generation_prompt");
  return tokenizer_.encode(turns({{"user", user_text}})[0] + format_.prompt, "the prompt");
}

// A turn starts with an added token, so it can be encoded apart from what comes before.
MarkedIds ChatTemplate::encode(const std::vector<Message>& messages, std::size_t first_learned,
                               TextEncoder& encoder, const std::string& source) const {
  MarkedIds marked;
  const auto append = [&](std::string_view text) {
    const std::vector<std::int32_t> ids = encoder.encode(text, source);
    marked.ids.insert(marked.ids.end(), ids.begin(), ids.end());
    marked.learned.resize(marked.ids.size());
  };
  for (std::size_t i = 0; std::string_view turn : turns(messages)) {
    const bool learned = messages[i].role == "assistant" && i >= first_learned;
    if (i++ == 0 && learned) {
      append(format_.without_system);
      turn.remove_prefix(format_.without_system.size());
    }
    std::size_t at = marked.ids.size();
    append(turn);
    if (!learned) continue;
    // The header ends with its line feeds. A token that reaches beyond them belongs to the words.
    const std::string feeds = format_.close.substr(format_.close.find('\n'));
    for (std::string seen; at < marked.ids.size(); ++at) {
      seen += tokenizer_.bytes_of(marked.ids[at]);
      const std::size_t found = seen.find(feeds);
      if (found != std::string::npos && found + feeds.size() < seen.size()) break;
    }
    std::size_t end = marked.ids.size();
    while (end > at && marked.ids[end - 1] != end_of_turn_) --end;
    std::fill(marked.learned.begin() + at, marked.learned.begin() + end, true);
  }
  append(format_.ending);
  return marked;
}

}  // namespace samples
