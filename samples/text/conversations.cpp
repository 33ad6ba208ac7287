#include "text/conversations.h"

#include <zlib.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/data_files.h"
#include "text/files.h"

namespace samples {
namespace {

/// Calls `visit` with each line that is not blank, and its number.
void for_each_line(const std::filesystem::path& file, bool in_folder, const auto& visit) {
  std::string line;
  std::int64_t number = 0;
  const auto finish = [&] {
    ++number;
    // A byte-order mark, left where files were joined.
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    if (line.find_first_not_of(" \t") != std::string::npos) visit(line, number);
    line.clear();
  };
  for_each_text_part(file, in_folder, [&](std::string_view part, bool) {
    for (std::size_t end = 0; (end = part.find_first_of("\r\n")) != std::string_view::npos;) {
      line += part.substr(0, end);
      part.remove_prefix(end + 1);
      finish();
    }
    line += part;
  });
  finish();
}

/// Whether `key` is present and not empty. A table that is saved as JSON has null, or an empty
/// value, in the columns that a row does not use.
bool has_value(const nlohmann::json& object, const char* key) {
  if (!object.contains(key)) return false;
  const nlohmann::json& value = object[key];
  return value.is_string() ? !value.get_ref<const std::string&>().empty() : !value.empty();
}

void append_messages(const nlohmann::json& list, std::vector<Message>& messages,
                     const std::string& where) {
  require(list.is_array(), "{}: the messages are not a list", where);
  for (const nlohmann::json& item : list) {
    const std::string name = fmt::format("{}: message {}", where, messages.size() + 1);
    require(item.contains("role"), R"({} has no "role")", name);
    const nlohmann::json& role = item["role"];
    require(role == "system" || role == "user" || role == "assistant",
            "{} has the role {}, and only system, user and assistant are supported", name,
            role.dump());
    for (const char* key : {"tool_calls", "function_call"})
      require(!has_value(item, key), "{} has {}, and tools are not supported", name, key);
    require(!has_value(item, "weight") || item["weight"] == 1,
            "{} has a weight, which is not supported", name);
    require(item.contains("content") && item["content"].is_string(),
            R"({} has no "content" that is a string)", name);
    messages.push_back({role, item["content"]});
    if (item.contains("reasoning_content") && item["reasoning_content"].is_string())
      messages.back().reasoning = item["reasoning_content"].get<std::string>();
  }
}

/// Gives a line the ids that TRL's SFTTrainer gives it.
class LineEncoder {
 public:
  LineEncoder(const Tokenizer& tokenizer, std::filesystem::path folder)
      : tokenizer_(tokenizer), folder_(std::move(folder)), encoder_(tokenizer) {}

  MarkedIds encode(const nlohmann::json& line, const std::string& where) {
    for (const char* key : {"tools", "chat_template_kwargs", "system"})
      require(!has_value(line, key), "{} has {}, which is not supported", where, key);
    std::vector<Message> messages;
    if (has_value(line, "messages")) {
      append_messages(line["messages"], messages, where);
      return encode_messages(messages, 0, where);
    }
    require(line.contains("prompt") && line.contains("completion"),
            R"({} has neither "messages", nor "prompt" and "completion")", where);
    const nlohmann::json& prompt = line["prompt"];
    const nlohmann::json& completion = line["completion"];
    if (prompt.is_string() && completion.is_string()) return encode_pair(prompt, completion, where);
    require(prompt.is_array() && completion.is_array(),
            R"({}: "prompt" and "completion" must be two strings, or two lists of messages)",
            where);
    append_messages(prompt, messages, where);
    append_messages(completion, messages, where);
    return encode_messages(messages, prompt.size(), where);
  }

 private:
  MarkedIds encode_messages(const std::vector<Message>& messages, std::size_t first_learned,
                            const std::string& where) {
    require(std::ranges::count(messages.begin() + first_learned, messages.end(), "assistant",
                               &Message::role) > 0,
            "{} has no assistant turn to learn", where);
    require(!tokenizer_.is_bytes(),
            "{} has messages, which need a model folder's tokenizer and chat template", where);
    if (!template_) template_.emplace(folder_, tokenizer_);
    return template_->encode(messages, first_learned, encoder_, where);
  }

  std::vector<std::int32_t> encode_text(const std::string& text, const std::string& where) {
    std::vector<std::int32_t> ids = tokenizer_.start_ids();
    for (const auto& more : {encoder_.encode(text, where), tokenizer_.end_ids()})
      ids.insert(ids.end(), more.begin(), more.end());
    return ids;
  }

  /// Encodes prompt and completion as one text. The ids to learn start where that text's ids first
  /// differ from those of the prompt alone.
  MarkedIds encode_pair(const std::string& prompt, std::string completion,
                        const std::string& where) {
    if (!tokenizer_.is_bytes()) {
      const std::optional<std::int32_t> id = tokenizer_.end_of_text();
      const std::string end = id ? tokenizer_.bytes_of(*id) : "";
      require(id && encoder_.encode(end, where) == std::vector{*id},
              "{}: the completion needs an end, but no eos_token of {} is an added token", where,
              folder_.string());
      if (!completion.ends_with(end)) completion += end;
    }
    MarkedIds marked{encode_text(prompt + completion, where), {}};
    const std::vector<std::int32_t> alone = encode_text(prompt, where);
    marked.learned.resize(std::ranges::mismatch(alone, marked.ids).in1 - alone.begin());
    marked.learned.resize(marked.ids.size(), true);
    require(marked.ids.size() > 1, "{} has nothing to learn", where);
    return marked;
  }

  Tokenizer tokenizer_;
  std::filesystem::path folder_;
  TextEncoder encoder_;
  std::optional<ChatTemplate> template_;
};

}  // namespace

Conversations::Conversations(const std::vector<std::string>& paths, const Tokenizer& tokenizer,
                             const std::filesystem::path& model_folder, std::int64_t context) {
  LineEncoder encoder(tokenizer, model_folder);
  for (const std::string& path : paths) {
    const std::int64_t before = size();
    for (const std::filesystem::path& file : data_files(path)) {
      for_each_line(file, file != path, [&](const std::string& line, std::int64_t number) {
        const std::string where = fmt::format("{} line {}", file.string(), number);
        add(encoder.encode(parse_json(line, where), where), context);
      });
    }
    require(size() > before, "{} is empty", path);
  }
}

void Conversations::add(const MarkedIds& marked, std::int64_t context) {
  const std::int64_t length = std::min(std::ssize(marked.ids) - 1, context);
  Sample& sample = samples_->emplace_back();
  sample.inputs.assign(std::max<std::int64_t>(length, 1), 0);
  sample.targets.assign(sample.inputs.size(), ignored);
  for (std::int64_t i = 0; i < length; ++i) {
    sample.inputs[i] = marked.ids[i];
    if (marked.learned[i + 1]) sample.targets[i] = marked.ids[i + 1];
  }
  if (std::ssize(marked.ids) > context + 1) ++cut_;
  const auto end = std::find(marked.learned.rbegin(), marked.learned.rend(), true);
  if (end != marked.learned.rend()) end_ids_.insert(marked.ids[marked.learned.rend() - end - 1]);
  if (std::ranges::max(sample.targets) == ignored) ++without_targets_;
  for (const std::vector<std::int32_t>* ids : {&sample.inputs, &sample.targets}) {
    largest_id_ = std::max(largest_id_, std::ranges::max(*ids));
    checksum_ = crc32_z(checksum_, reinterpret_cast<const Bytef*>(ids->data()),
                        std::span(*ids).size_bytes());
  }
}

sg::dist::Dataset Conversations::samples(std::int64_t first, std::int64_t end) const {
  return {end - first, [first, all = samples_](const std::vector<std::int64_t>& indices) {
            std::int64_t longest = 1;
            for (const std::int64_t index : indices)
              longest = std::max(longest, std::ssize(all->at(first + index).inputs));
            std::vector<std::int64_t> inputs(indices.size() * longest, 0);
            std::vector<std::int64_t> targets(inputs.size(), ignored);
            for (std::int64_t row = 0; row < std::ssize(indices); ++row) {
              const Sample& sample = (*all)[first + indices[row]];
              std::ranges::copy(sample.inputs, inputs.begin() + row * longest);
              std::ranges::copy(sample.targets, targets.begin() + row * longest);
            }
            const sg::Shape shape{std::ssize(indices), longest};
            return std::pair(sg::from_data(inputs, shape), sg::from_data(targets, shape));
          }};
}

std::pair<sg::Tensor, sg::Tensor> without_padding(const sg::Tensor& inputs,
                                                  const sg::Tensor& targets) {
  const std::vector<std::int64_t> ids = targets.to_vector<std::int64_t>();
  const std::int64_t width = targets.size(1);
  std::int64_t length = 1;
  for (std::int64_t i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] != Conversations::ignored) length = std::max(length, i % width + 1);
  }
  return {inputs.slice(1, 0, length).contiguous(), targets.slice(1, 0, length).contiguous()};
}

}  // namespace samples
