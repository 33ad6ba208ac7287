#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "text/added_tokens.h"
#include "text/byte_pairs.h"
#include "text/split_pattern.h"

namespace samples {

/// The steps that a byte-level BPE tokenizer's files describe, in the order in which they apply.
struct TokenizerRules {
  /// Cuts each piece of the text into the matches of a pattern and the gaps between them.
  struct Split {
    SplitPattern pattern;
    bool keeps_matches = true;
    bool keeps_gaps = true;
  };

  /// From tokenizer.json, or else vocab.json and merges.txt. Refuses what is not implemented.
  static TokenizerRules read(const std::filesystem::path& folder);

  AddedTokens raw_tokens;
  bool nfc = false;
  AddedTokens normalized_tokens;
  std::vector<Split> splits;
  bool prefix_space = false;  ///< puts a space before each piece that does not start with one
  std::optional<Split> last_split;
  std::optional<BytePairs> pairs;

  std::map<std::int32_t, AddedToken> added;
  std::vector<std::int32_t> start_ids;
  std::vector<std::int32_t> end_ids;
  std::optional<std::int32_t> end_of_text;
};

}  // namespace samples
