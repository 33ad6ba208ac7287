#include "text/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "text/byte_pairs.h"
#include "text/files.h"
#include "training/require.h"

namespace samples {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* end_marker = "<|endoftext|>";

/// Calls `visit` on GPT-2's words. Space is spelt out, because PCRE2's \s also takes U+180E.
void for_each_word(std::string_view text, std::size_t offset, const std::string& source,
                   const auto& visit) {
  static const std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> pattern = [] {
    const std::string expression = fmt::format(
        R"('(?:s|t|re|ve|m|ll|d)| ?\p{{L}}+| ?\p{{N}}+| ?[^{0}\p{{L}}\p{{N}}]+|[{0}]+(?![^{0}])|[{0}]+)",
        R"(\t-\r\x85\p{Z})");
    int error = 0;
    PCRE2_SIZE where = 0;
    pcre2_code* code =
        pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.c_str()), expression.size(),
                      PCRE2_UTF | PCRE2_ANCHORED, &error, &where, nullptr);
    require(code != nullptr, "this PCRE2 has no Unicode support");
    return std::unique_ptr<pcre2_code, void (*)(pcre2_code*)>(code, pcre2_code_free);
  }();
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  for (std::size_t at = 0; at < text.size();) {
    // The first call checks all the rest.
    const int found =
        pcre2_match(pattern.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                    at == 0 ? 0 : PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    require(found > 0, "{} is not valid UTF-8 near byte {}", source,
            offset + pcre2_get_startchar(match.get()));
    const std::size_t end = pcre2_get_ovector_pointer(match.get())[1];
    visit(text.substr(at, end - at));
    at = end;
  }
}

BytePairs::Merge merge_in(const std::string& line, const fs::path& path) {
  const std::size_t space = line.find(' ');
  require(space != std::string::npos, "{}: '{}' is not two tokens", path.string(), line);
  return {line.substr(0, space), line.substr(space + 1)};
}

bool has_classic_files(const fs::path& folder) {
  return fs::exists(folder / "vocab.json") && fs::exists(folder / "merges.txt");
}

BytePairs read_pairs(const fs::path& folder) {
  std::vector<BytePairs::Merge> merges;
  if (has_classic_files(folder)) {
    std::istringstream lines(read_text(folder / "merges.txt"));
    for (std::string line; std::getline(lines, line);) {
      if (!line.empty() && !line.starts_with("#version"))
        merges.push_back(merge_in(line, folder / "merges.txt"));
    }
    return {read_json(folder / "vocab.json").get<std::map<std::string, std::int64_t>>(), merges,
            folder / "vocab.json"};
  }
  const fs::path path = folder / "tokenizer.json";
  const Json model = read_json(path).at("model");
  for (const Json& merge : model.at("merges"))
    merges.push_back(merge.is_string() ? merge_in(merge, path) : merge.get<BytePairs::Merge>());
  return {model.at("vocab").get<std::map<std::string, std::int64_t>>(), merges, path};
}

/// The end of a text, and what was added to the vocabulary later, such as a padding token.
std::map<std::string, std::int32_t> read_specials(const fs::path& folder, const BytePairs& pairs) {
  std::map<std::string, std::int32_t> specials;
  if (fs::exists(folder / "tokenizer.json")) {
    for (const Json& token : read_json(folder / "tokenizer.json").value("added_tokens", Json())) {
      for (const char* rule : {"lstrip", "rstrip", "single_word"})
        require(!token.value(rule, false), "{}: the added token {} has {}, which is not supported",
                folder.string(), token.at("content").dump(), rule);
      specials[token.at("content")] = token.at("id");
    }
  } else if (fs::exists(folder / "added_tokens.json")) {
    read_json(folder / "added_tokens.json").get_to(specials);
  }
  if (const std::int32_t id = pairs.id_of(end_marker); id >= 0) specials[end_marker] = id;
  for (const auto& [text, id] : specials)
    require(!text.empty() && id >= 0, "{}: an added token is empty or negative", folder.string());
  return specials;
}

}  // namespace

bool Tokenizer::is_in(const fs::path& folder) {
  return has_classic_files(folder) || fs::exists(folder / "tokenizer.json");
}

Tokenizer Tokenizer::gpt2(const fs::path& folder) {
  require(is_in(folder), "{} has neither vocab.json and merges.txt, nor tokenizer.json",
          folder.string());
  Tokenizer tokenizer;
  tokenizer.folder_ = folder;
  try {
    tokenizer.pairs_ = std::make_shared<BytePairs>(read_pairs(folder));
    tokenizer.specials_ = read_specials(folder, *tokenizer.pairs_);
  } catch (const Json::exception& error) {
    throw sg::Error(
        fmt::format("the tokenizer in {} is not GPT-2's kind: {}", folder.string(), error.what()));
  }
  return tokenizer;
}

std::int64_t Tokenizer::vocab() const {
  std::int64_t count = is_bytes() ? 256 : pairs_->size();
  for (const auto& [text, id] : specials_) count = std::max(count, std::int64_t{id} + 1);
  return count;
}

std::optional<std::int32_t> Tokenizer::end_of_text() const {
  const auto found = specials_.find(end_marker);
  return found == specials_.end() ? std::nullopt : std::optional(found->second);
}

void Tokenizer::check_fits(std::int64_t model_vocab) const {
  require(is_bytes() || model_vocab >= vocab(),
          "the tokenizer has {} ids, but the model of {} only {}", vocab(), folder_.string(),
          model_vocab);
}

std::vector<std::int32_t> Tokenizer::encode(const std::string& text,
                                            const std::string& source) const {
  std::vector<std::int32_t> ids;
  if (is_bytes()) {
    for (const unsigned char byte : text) ids.push_back(byte);
    return ids;
  }
  std::map<std::size_t, std::pair<std::size_t, std::int32_t>> marks;  // length and id, by place
  for (const auto& [mark, id] : specials_) {  // sorted, so the longer of two at one place wins
    for (std::size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at + 1))
      marks[at] = {mark.size(), id};
  }
  std::unordered_map<std::string_view, std::vector<std::int32_t>> known;
  for (std::size_t at = 0; at < text.size();) {
    const auto mark = marks.lower_bound(at);
    const std::size_t end = mark == marks.end() ? text.size() : mark->first;
    for_each_word(std::string_view(text).substr(at, end - at), at, source,
                  [&](std::string_view word) {
                    std::vector<std::int32_t>& own = known[word];
                    if (own.empty()) own = pairs_->encode(word);
                    ids.insert(ids.end(), own.begin(), own.end());
                  });
    if (mark == marks.end()) break;
    ids.push_back(mark->second.second);
    at = end + mark->second.first;
  }
  return ids;
}

std::string Tokenizer::decode(const std::vector<std::int64_t>& ids) const {
  std::string text;
  for (const std::int64_t id : ids) {
    const auto special =
        std::ranges::find_if(specials_, [&](const auto& one) { return one.second == id; });
    if (special != specials_.end()) {
      text += special->first;
    } else if (is_bytes()) {
      text += id < 256 ? static_cast<char>(id) : '?';
    } else {
      text += id < pairs_->size() ? pairs_->bytes_of(id) : "?";
    }
  }
  std::ranges::replace_if(
      text,
      [](unsigned char byte) {
        return (byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7F;
      },
      '?');
  // The JSON writer replaces what is not UTF-8.
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace))
      .get<std::string>();
}

void Tokenizer::copy_files(const fs::path& folder) const {
  if (is_bytes()) return;
  for (const char* name : file_names) {
    if (fs::exists(folder_ / name))
      sg::write_file_atomically(folder / name, read_text(folder_ / name));
  }
}

}  // namespace samples
