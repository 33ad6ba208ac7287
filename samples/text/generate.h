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
  /// Only this many of the model's ids are drawn from.
  std::int64_t vocab;
  /// With 0, always the likeliest token.
  double temperature = 0.8;
  /// Draws among only this many of the likeliest; 0 for all.
  std::int64_t top_k = 0;
  /// And of those, among the fewest that together have this probability.
  double top_p = 1;
  /// Stops after one of these.
  std::vector<std::int64_t> end_ids;
  /// Stops early after this long.
  double seconds = 1e9;
};

struct Continuation {
  std::vector<std::int64_t> ids;
  /// Whether the last is one of the `end_ids`.
  bool ended = false;
  /// Without the first token, which waits for the whole prompt, unless that is the only one.
  double tokens_per_second = 0;
};

/// How many ids to draw from. Llama and Qwen may have a few that their tokenizer lacks, and as in
/// transformers those take part. A GPT-2 may be running on bytes.
inline std::int64_t drawable_ids(const DecoderConfig& config, const Tokenizer& tokenizer) {
  return config.is_gpt2() ? tokenizer.vocab() : config.vocab;
}

/// Every rank must call it, and gets rank 0's choices.
Continuation generate(const DistributedDecoder& model, std::vector<std::int64_t> prompt,
                      const GenerateOptions& options);

}  // namespace samples
