#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "training/require.h"

namespace samples {

/// Text as byte tokens, cut into samples of `context` inputs and their successors.
struct Corpus {
  static constexpr std::int64_t vocab = 256;

  /// Joins files in the order given. A folder stands for the files below it, sorted by path,
  /// without hidden ones.
  Corpus(const std::vector<std::string>& paths, double val_fraction, std::int64_t context);

  sg::Tensor tokens;  ///< uint8
  std::int64_t train_tokens;
  sg::dist::Dataset train;
  sg::dist::Dataset validation;
};

/// Byte tokens as text that is safe to print: valid UTF-8 without control characters.
std::string printable(const std::vector<std::int64_t>& tokens);

}  // namespace samples
