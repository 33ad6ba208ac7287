#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "text/added_tokens.h"
#include "text/byte_pairs.h"
#include "text/split_pattern.h"

namespace samples {

/// What the files of a byte-level BPE tokenizer say, in the order in which it is applied.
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
  bool prefix_space = false;  ///< for each piece so far that starts with none
  std::optional<Split> last_split;
  std::optional<BytePairs> pairs;

  std::map<std::int32_t, AddedToken> added;
  std::vector<std::int32_t> start_ids;
  std::vector<std::int32_t> end_ids;
  std::optional<std::int32_t> end_of_text;
};

}  // namespace samples
