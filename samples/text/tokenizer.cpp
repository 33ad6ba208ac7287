#include "text/tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/encoder.h"
#include "text/files.h"
#include "text/tokenizer_rules.h"
#include "training/require.h"

namespace samples {

namespace fs = std::filesystem;

bool Tokenizer::is_in(const fs::path& folder) {
  return exists(folder / "tokenizer.json") ||
         (exists(folder / "vocab.json") && exists(folder / "merges.txt"));
}

Tokenizer Tokenizer::load(const fs::path& folder) {
  require(is_in(folder), "{} has neither vocab.json and merges.txt, nor tokenizer.json",
          folder.string());
  Tokenizer tokenizer;
  tokenizer.folder_ = folder;
  tokenizer.rules_ = std::make_shared<TokenizerRules>(TokenizerRules::read(folder));
  return tokenizer;
}

std::int64_t Tokenizer::vocab() const {
  if (is_bytes()) return 256;
  return std::max<std::int64_t>(rules_->pairs->size(),
                                rules_->added.empty() ? 0 : rules_->added.rbegin()->first + 1);
}

std::optional<std::int32_t> Tokenizer::end_of_text() const {
  return is_bytes() ? std::nullopt : rules_->end_of_text;
}

std::vector<std::int32_t> Tokenizer::start_ids() const {
  return is_bytes() ? std::vector<std::int32_t>() : rules_->start_ids;
}

std::vector<std::int32_t> Tokenizer::end_ids() const {
  return is_bytes() ? std::vector<std::int32_t>() : rules_->end_ids;
}

std::optional<std::int32_t> Tokenizer::mark(const std::string& text) const {
  if (is_bytes()) return std::nullopt;
  for (const auto& [id, token] : rules_->added) {
    if (token.text == text && !token.lstrip && !token.rstrip) return id;
  }
  return std::nullopt;
}

void Tokenizer::check_fits(std::int64_t model_vocab) const {
  require(is_bytes() || model_vocab >= vocab(),
          "the tokenizer has {} ids in {}, but the model only {}", vocab(), folder_.string(),
          model_vocab);
}

std::vector<std::int32_t> Tokenizer::encode(const std::string& text,
                                            const std::string& source) const {
  return TextEncoder(*this).encode(text, source);
}

std::string Tokenizer::bytes_of(std::int64_t id) const {
  if (id < 0 || id >= vocab()) return "?";
  if (is_bytes()) return {static_cast<char>(id)};
  const auto added = rules_->added.find(static_cast<std::int32_t>(id));
  if (added != rules_->added.end()) return added->second.text;
  return id < rules_->pairs->size() ? rules_->pairs->bytes_of(id) : "?";
}

std::string Tokenizer::decode(const std::vector<std::int64_t>& ids) const {
  using Json = nlohmann::json;
  std::string text;
  for (const std::int64_t id : ids) text += bytes_of(id);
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

}  // namespace samples
