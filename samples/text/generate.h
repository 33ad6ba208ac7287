#pragma once

#include <cstdint>
#include <vector>

#include "models/gpt.h"

namespace samples {

struct GenerateOptions {
  std::int64_t tokens;
  std::int64_t context;
  /// The tokenizer's ids; the model may have more.
  std::int64_t vocab;
  /// With 0, always the likeliest token.
  double temperature = 0.8;
  /// Draws among only this many of the likeliest; 0 for all.
  std::int64_t top_k = 0;
  /// Stops early after this long.
  double seconds = 1e9;
};

/// `prompt` and its continuation. Every rank must call it, and gets rank 0's choices.
std::vector<std::int64_t> generate(const sg::training::Distributed<Gpt>& model,
                                   std::vector<std::int64_t> prompt,
                                   const GenerateOptions& options);

}  // namespace samples
