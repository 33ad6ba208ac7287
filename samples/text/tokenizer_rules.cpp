#include "text/tokenizer_rules.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <sstream>
#include <unordered_set>

#include "text/files.h"
#include "text/tokenizer_config.h"
#include "text/unicode.h"
#include "training/require.h"

namespace samples {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* gpt2_end = "<|endoftext|>";
constexpr const char* gpt2_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
/// The pre_tokenizer Digits uses Rust's tables of digits, which are those of Unicode 17.
constexpr const char* any_digit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

/// Null if it is absent.
const Json& setting(const Json& object, const char* name) {
  static const Json absent;
  return object.contains(name) ? object[name] : absent;
}

bool is_set(const Json& value) {
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !(value.is_null() || value == false || value == 0);
}

/// The steps of one part of tokenizer.json, such as its normalizer. A part is null, one step, or a
/// Sequence that has its steps under the key `list`.
std::vector<Json> steps_of(const Json& part, const char* list) {
  if (part.is_null()) return {};
  if (part.at("type") != "Sequence") return {part};
  std::vector<Json> steps;
  for (const Json& inner : part.at(list)) {
    for (Json& step : steps_of(inner, list)) steps.push_back(std::move(step));
  }
  return steps;
}

class RulesReader {
 public:
  explicit RulesReader(const fs::path& folder)
      : folder_(folder), config_(read_tokenizer_config(folder)) {}

  TokenizerRules read() {
    const bool whole = exists(folder_ / "tokenizer.json");
    file_ = folder_ / (whole ? "tokenizer.json" : "vocab.json");
    try {
      whole ? read_tokenizer_json() : read_classic_files();
      for (AddedToken token : std::views::values(added_)) {
        rules_.added[token.id] = token;
        if (token.normalized && rules_.nfc) token.text = to_nfc(token.text);
        (token.normalized ? rules_.normalized_tokens : rules_.raw_tokens).add(token);
      }
      const std::string end = token_text(setting(config_, "eos_token"));
      rules_.end_of_text = id_of(end.empty() ? gpt2_end : end);
    } catch (const Json::exception& error) {
      require(false, "{} is not a byte-level BPE tokenizer: {}", file_, error.what());
    }
    return std::move(rules_);
  }

 private:
  void expect(bool supported, std::string_view name, const Json& value) const {
    if (!supported) require(false, "{}: {} {} is not supported", file_, name, value.dump());
  }

  std::int32_t checked_id(const Json& id) const {
    expect(id.is_number_unsigned() && id < 1 << 24, "the id", id);
    return id;
  }

  std::optional<std::int32_t> id_of(const std::string& token) const {
    if (added_.contains(token)) return added_.at(token).id;
    return ids_.contains(token) ? std::optional(ids_.at(token)) : std::nullopt;
  }

  void read_tokenizer_json() {
    const Json json = read_json(file_);
    const Json& model = json.at("model");
    const Json& type = setting(model, "type");
    expect(type == "BPE" || (type.is_null() && model.contains("merges")), "the model type", type);
    for (const char* name :
         {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"})
      expect(!is_set(setting(model, name)), name, setting(model, name));
    expect(setting(json, "truncation").is_null(), "truncation", setting(json, "truncation"));
    // Padding to the longest text of a batch is allowed, since it leaves a single text alone.
    const Json& padding = setting(json, "padding");
    expect(padding.is_null() || (setting(padding, "strategy") == "BatchLongest" &&
                                 !is_set(setting(padding, "pad_to_multiple_of"))),
           "padding", padding);
    for (const Json& step : steps_of(setting(json, "normalizer"), "normalizers")) {
      expect(step.at("type") == "NFC", "the normalizer", step.at("type"));
      rules_.nfc = true;
    }
    read_pre_tokenizer(setting(json, "pre_tokenizer"));
    for (const Json& step : steps_of(setting(json, "post_processor"), "processors"))
      read_post_processor(step);
    read_model(model);
    // Like Hugging Face's tokenizers library, this ignores the file's ids for added tokens, and
    // numbers them itself.
    for (const Json& token : setting(json, "added_tokens")) add(token, std::nullopt);
    for (const auto& [id, token] : configured_tokens()) add(token, std::nullopt);
    add_named_tokens();
  }

  void read_pre_tokenizer(const Json& part) {
    bool on_bytes = false;
    for (const Json& step : steps_of(part, "pretokenizers")) {
      const Json& type = step.at("type");
      expect(!on_bytes, "after ByteLevel, the pre_tokenizer", type);
      if (type == "ByteLevel") {
        on_bytes = true;
        rules_.prefix_space = step.at("add_prefix_space");
        if (step.value("use_regex", true)) rules_.last_split = {{gpt2_words, file_}};
      } else if (type == "Digits") {
        const std::string more = step.at("individual_digits") ? "" : "+";
        rules_.splits.push_back({{any_digit + more, file_}});
      } else {
        expect(type == "Split", "the pre_tokenizer", type);
        read_split(step);
      }
    }
    expect(on_bytes, "without ByteLevel, the pre_tokenizer", part);
  }

  void read_split(const Json& step) {
    const Json& behavior = step.at("behavior");
    const bool isolated = behavior == "Isolated";
    expect(isolated || behavior == "Removed", "the pre_tokenizer Split with behavior", behavior);
    const Json& pattern = step.at("pattern");
    const std::string expression =
        pattern.contains("Regex") ? pattern["Regex"].get<std::string>()
                                  : SplitPattern::quote(pattern.at("String").get<std::string>());
    const bool inverted = step.value("invert", false);
    rules_.splits.push_back({{expression, file_ + ": the pattern of the pre_tokenizer Split"},
                             isolated || inverted,
                             isolated || !inverted});
  }

  void read_post_processor(const Json& step) {
    const Json& type = step.at("type");
    if (type == "ByteLevel") return;  // it changes offsets only
    expect(rules_.start_ids.empty() && rules_.end_ids.empty(), "a second post_processor", type);
    if (type == "RobertaProcessing" || type == "BertProcessing") {
      rules_.start_ids = {checked_id(step.at("cls").at(1))};
      rules_.end_ids = {checked_id(step.at("sep").at(1))};
      return;
    }
    expect(type == "TemplateProcessing", "the post_processor", type);
    int texts = 0;
    for (const Json& item : step.at("single")) {
      if (item.contains("Sequence")) {
        ++texts;
        continue;
      }
      const std::string name = item.at("SpecialToken").at("id");
      for (const Json& id : step.at("special_tokens").at(name).at("ids"))
        (texts == 0 ? rules_.start_ids : rules_.end_ids).push_back(checked_id(id));
    }
    expect(texts == 1, "the post_processor's template", step.at("single"));
  }

  void read_vocabulary(const Json& vocabulary) {
    ids_.reserve(vocabulary.size());
    for (const auto& [token, id] : vocabulary.get_ref<const Json::object_t&>())
      ids_[token] = checked_id(id);
    next_id_ = static_cast<std::int32_t>(ids_.size());
  }

  static BytePairs::Merge merge_in(const std::string& line, const std::string& file) {
    const std::size_t space = line.find(' ');
    require(space != std::string::npos, "{}: '{}' is not two tokens", file, line);
    return {line.substr(0, space), line.substr(space + 1)};
  }

  void read_model(const Json& model) {
    read_vocabulary(model.at("vocab"));
    std::vector<BytePairs::Merge> merges;
    for (const Json& merge : model.at("merges"))
      merges.push_back(merge.is_string() ? merge_in(merge, file_) : merge.get<BytePairs::Merge>());
    BytePairs::Options options{.ignore_merges = is_set(setting(model, "ignore_merges")),
                               .fuse_unknown = is_set(setting(model, "fuse_unk"))};
    const Json& unknown = setting(model, "unk_token");
    if (!unknown.is_null()) options.unknown = id_of(unknown).value_or(-1);
    rules_.pairs.emplace(ids_, merges, options, file_);
    expect(unknown.is_null() || options.unknown >= 0 || rules_.pairs->has_every_byte(),
           "outside the vocabulary, the unk_token", unknown);
  }

  void add(const Json& token, std::optional<std::int32_t> id) {
    const std::string text = token_text(token);
    expect(!text.empty(), "the added token", token);
    expect(!is_set(setting(token, "single_word")), "single_word in the added token", text);
    if (!id) id = id_of(text).value_or(next_id_);
    next_id_ = std::max(next_id_, *id + 1);
    added_[text] = {text, *id, is_set(setting(token, "normalized")),
                    is_set(setting(token, "lstrip")), is_set(setting(token, "rstrip"))};
  }

  std::map<std::int32_t, Json> configured_tokens() const {
    std::map<std::int32_t, Json> tokens;
    for (const auto& entry : setting(config_, "added_tokens_decoder").items())
      tokens[checked_id(Json::parse(entry.key()))] = entry.value();
    return tokens;
  }

  /// transformers treats any token that a setting names as special, such as eos_token, as an added
  /// token.
  void add_named_tokens() {
    expect(!is_set(setting(config_, "split_special_tokens")), "split_special_tokens", true);
    const auto add_known = [&](const Json& token) {
      const std::string text = token_text(token);
      if (ids_.contains(text) && !added_.contains(text)) add(token, std::nullopt);
    };
    for (const auto& entry : config_.items()) {
      if (entry.key().ends_with("_token")) add_known(entry.value());
      if (entry.key().ends_with("_special_tokens")) std::ranges::for_each(entry.value(), add_known);
    }
  }

  /// Reads vocab.json and merges.txt. They do not say how text is split into words. That depends on
  /// transformers' tokenizer class, and only GPT-2's class is implemented here.
  void read_classic_files() {
    Json kind = setting(config_, "tokenizer_class");
    if (kind.is_null() && exists(folder_ / "config.json"))
      kind = setting(read_json(folder_ / "config.json"), "model_type");
    expect(
        kind.is_null() || kind == "gpt2" || kind == "GPT2Tokenizer" || kind == "GPT2TokenizerFast",
        "without a tokenizer.json, the tokenizer of", kind);
    rules_.prefix_space = is_set(setting(config_, "add_prefix_space"));
    rules_.last_split = {{gpt2_words, file_}};
    read_vocabulary(read_json(file_));
    if (exists(folder_ / "added_tokens.json")) {
      const Json added = read_json(folder_ / "added_tokens.json");
      for (const auto& entry : added.items()) add(entry.key(), checked_id(entry.value()));
    }
    for (const auto& [id, token] : configured_tokens()) add(token, id);
    for (const char* name : {"bos_token", "eos_token", "unk_token"})
      config_.emplace(name, gpt2_end);
    add_named_tokens();
    const auto ids_if = [&](const char* wanted, const char* name) {
      const std::optional<std::int32_t> id = id_of(token_text(config_[name]));
      return id && is_set(setting(config_, wanted)) ? std::vector{*id}
                                                    : std::vector<std::int32_t>();
    };
    rules_.start_ids = ids_if("add_bos_token", "bos_token");
    rules_.end_ids = ids_if("add_eos_token", "eos_token");
    read_merges_file(folder_ / "merges.txt");
  }

  void read_merges_file(const std::string& file) {
    std::string text = read_text(file);
    require(valid_utf8_length(text) == text.size(), "{} is cut short, or is not UTF-8", file);
    std::ranges::replace(text, '\r', '\n');
    std::istringstream lines(text);
    std::vector<BytePairs::Merge> merges;
    std::unordered_set<std::string> made;
    for (std::string line; std::getline(lines, line);) {
      if (line.empty() || line.starts_with("#version")) continue;
      merges.push_back(merge_in(line, file));
      made.insert(merges.back().first + merges.back().second);
    }
    rules_.pairs.emplace(ids_, merges, BytePairs::Options(), file);
    // Detects a truncated merges.txt: the vocabulary then has a token that no merge makes, although
    // it is two other tokens joined.
    for (const std::string& token : std::views::keys(ids_)) {
      if (made.contains(token) || added_.contains(token)) continue;
      for (std::size_t at = 1; at < token.size(); ++at)
        require(!ids_.contains(token.substr(0, at)) || !ids_.contains(token.substr(at)),
                "{} is incomplete: no merge makes '{}', which is in vocab.json", file, token);
    }
  }

  fs::path folder_;
  Json config_;
  std::string file_;
  WordMap<std::int32_t> ids_;
  std::map<std::string, AddedToken> added_;
  std::int32_t next_id_ = 0;
  TokenizerRules rules_;
};

}  // namespace

TokenizerRules TokenizerRules::read(const fs::path& folder) { return RulesReader(folder).read(); }

}  // namespace samples
