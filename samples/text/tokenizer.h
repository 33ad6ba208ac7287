#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace samples {

struct TokenizerRules;

/// Text to ids and back. By default each byte is its own id.
class Tokenizer {
 public:
  /// The files of a model folder that may belong to its tokenizer.
  static constexpr std::array file_names{"vocab.json",
                                         "merges.txt",
                                         "tokenizer.json",
                                         "tokenizer_config.json",
                                         "special_tokens_map.json",
                                         "added_tokens.json",
                                         "chat_template.jinja"};

  /// Byte-level BPE, from a model folder's tokenizer.json, or else GPT-2's vocab.json and
  /// merges.txt. A setting that is not implemented is refused by name.
  static Tokenizer load(const std::filesystem::path& folder);
  static Tokenizer gpt2(const std::filesystem::path& folder) { return load(folder); }
  static bool is_in(const std::filesystem::path& folder);

  bool is_bytes() const { return rules_ == nullptr; }
  std::int64_t vocab() const;
  /// The folder's eos_token, or else <|endoftext|>.
  std::optional<std::int32_t> end_of_text() const;
  /// What transformers puts before and after a text, such as Llama's first token.
  std::vector<std::int32_t> start_ids() const;
  std::vector<std::int32_t> end_ids() const;
  /// The id of the added token with exactly this text, unless it strips the white space beside it.
  std::optional<std::int32_t> mark(const std::string& text) const;
  /// Throws if the tokenizer has more ids than the model. A tokenizer of bytes always passes, since
  /// only the bytes that occur in the data need to fit.
  void check_fits(std::int64_t model_vocab) const;
  /// Does not add `start_ids` or `end_ids`. `source` names the text in errors. For many texts, a
  /// `TextEncoder` is quicker.
  std::vector<std::int32_t> encode(const std::string& text, const std::string& source) const;
  /// A token's bytes, or "?" if there is no such id.
  std::string bytes_of(std::int64_t id) const;
  /// The text of `ids`, made safe to print: it is valid UTF-8, and ASCII control characters other
  /// than line feeds and tabs become "?".
  std::string decode(const std::vector<std::int64_t>& ids) const;

 private:
  friend class TextEncoder;

  std::shared_ptr<const TokenizerRules> rules_;
  std::filesystem::path folder_;
};

}  // namespace samples
