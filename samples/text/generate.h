#pragma once

#include <cstdint>
#include <vector>

#include "models/plans.h"
#include "text/tokenizer.h"

namespace samples {

struct GenerateOptions {
  std::int64_t tokens;
  /// The most tokens that the model sees at once.
  std::int64_t context;
  /// Only ids below this number are drawn.
  std::int64_t vocab;
  /// Divides the logits. With 0, the likeliest token is always chosen.
  double temperature = 0.8;
  /// Only this many of the likeliest tokens can be drawn; 0 for no limit.
  std::int64_t top_k = 0;
  /// After `top_k`, only the fewest tokens that together have this probability can be drawn.
  double top_p = 1;
  /// Generating stops after one of these ids.
  std::vector<std::int64_t> end_ids;
  /// Generating stops early after this time.
  double seconds = 1e9;
};

struct Continuation {
  std::vector<std::int64_t> ids;
  /// Whether the last id is one of the `end_ids`.
  bool ended = false;
  /// Leaves out the first token, whose time includes the whole prompt, unless it is the only token.
  double tokens_per_second = 0;
};

/// How many ids to draw from. Llama and Qwen may have a few more ids than their tokenizer, and as
/// in transformers those can be drawn too. GPT-2 is limited to its tokenizer's ids, because it may
/// be running on bytes.
inline std::int64_t drawable_ids(const DecoderConfig& config, const Tokenizer& tokenizer) {
  return config.is_gpt2() ? tokenizer.vocab() : config.vocab;
}

/// Continues `prompt`. Every rank must call it, and all get the tokens that rank 0 draws.
Continuation generate(const DistributedDecoder& model, std::vector<std::int64_t> prompt,
                      const GenerateOptions& options);

}  // namespace samples
