#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace samples {

class BytePairs;

/// Text to ids and back. By default each byte is its own id.
class Tokenizer {
 public:
  /// The files that may belong to one.
  static constexpr std::array file_names{"vocab.json",
                                         "merges.txt",
                                         "tokenizer.json",
                                         "tokenizer_config.json",
                                         "special_tokens_map.json",
                                         "added_tokens.json"};

  /// GPT-2's byte-level BPE, from a model folder's vocab.json and merges.txt, or its
  /// tokenizer.json.
  static Tokenizer gpt2(const std::filesystem::path& folder);
  static bool is_in(const std::filesystem::path& folder);

  bool is_bytes() const { return pairs_ == nullptr; }
  std::int64_t vocab() const;
  std::optional<std::int32_t> end_of_text() const;
  /// Throws if it has more ids than a model. Bytes need only be those that occur.
  void check_fits(std::int64_t model_vocab) const;
  /// `source` names the text in errors.
  std::vector<std::int32_t> encode(const std::string& text, const std::string& source) const;
  /// Safe to print: valid UTF-8 without control characters.
  std::string decode(const std::vector<std::int64_t>& ids) const;
  /// Puts the files that it came from into another folder.
  void copy_files(const std::filesystem::path& folder) const;

 private:
  std::shared_ptr<const BytePairs> pairs_;
  std::map<std::string, std::int32_t> specials_;  // never split or merged
  std::filesystem::path folder_;
};

}  // namespace samples
