#pragma once

#include "models/decoder.h"

// GPT-2's layers. `Decoder` (decoder.h) has the `forward` that runs them: `embed`, `run_block` for
// each block, `normalise`, and the product with `head_weight`. Nothing here depends on how the
// model is divided among ranks.
namespace samples {

/// A Transformer block: causal self-attention, and then the feed-forward network of `up` and
/// `down`. Each of the two reads a normalised copy of `x`, and adds its result to `x`.
struct GptBlock : sg::nn::Module {
  explicit GptBlock(const DecoderConfig& config);
  /// `x` and the result are [batch, positions, width]. `cache` is only for generating.
  sg::Tensor forward(sg::Tensor x, sg::nn::KeyValueCache* cache = nullptr) const;

  sg::nn::Handle<sg::nn::LayerNorm> norm1;
  sg::nn::Handle<sg::nn::MultiheadAttention> attention;
  sg::nn::Handle<sg::nn::LayerNorm> norm2;
  sg::nn::Handle<sg::nn::Linear> up;
  sg::nn::Handle<sg::nn::Linear> down;
  sg::nn::Handle<sg::nn::Dropout> drop;
};

/// GPT-2: learned embeddings of the tokens and their positions, the blocks, and a final norm. The
/// head has no weight of its own: it is tied to `tokens`, whose matrix also makes the logits.
class Gpt : public Decoder {
 public:
  explicit Gpt(const DecoderConfig& config);

  sg::nn::Handle<sg::nn::Embedding> tokens;
  sg::nn::Handle<sg::nn::Embedding> positions;
  sg::nn::Handle<sg::nn::Dropout> drop;
  sg::nn::Handle<sg::nn::ModuleList<GptBlock>> blocks;
  sg::nn::Handle<sg::nn::LayerNorm> norm;

 protected:
  sg::Tensor embed(const sg::Tensor& ids, std::int64_t first_position) const override;
  sg::Tensor run_block(std::int64_t index, const sg::Tensor& x,
                       sg::nn::KeyValueCache* cache) const override {
    return (*blocks)[index](x, cache);
  }
  sg::Tensor normalise(const sg::Tensor& x) const override {
    return norm(x, sg::NormOutput::lowered);
  }
  const sg::Tensor& head_weight() const override { return tokens->weight; }
};

}  // namespace samples
