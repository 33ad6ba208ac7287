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
  /// The files that may belong to one.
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
  /// The id of an added token that is just this text, and leaves the space around it alone.
  std::optional<std::int32_t> mark(const std::string& text) const;
  /// Throws if it has more ids than a model. Bytes need only be those that occur.
  void check_fits(std::int64_t model_vocab) const;
  /// Adds no ids of its own. `source` names the text in errors. For many texts, a `TextEncoder` is
  /// quicker.
  std::vector<std::int32_t> encode(const std::string& text, const std::string& source) const;
  /// "?" for an id that it lacks.
  std::string bytes_of(std::int64_t id) const;
  /// Safe to print: valid UTF-8 without control characters.
  std::string decode(const std::vector<std::int64_t>& ids) const;

 private:
  friend class TextEncoder;

  std::shared_ptr<const TokenizerRules> rules_;
  std::filesystem::path folder_;
};

}  // namespace samples
