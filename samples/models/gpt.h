#pragma once

#include "models/decoder.h"

namespace samples {

struct GptBlock : sg::nn::Module {
  explicit GptBlock(const DecoderConfig& config);
  sg::Tensor forward(sg::Tensor x, sg::nn::KeyValueCache* cache = nullptr) const;

  sg::nn::Handle<sg::nn::LayerNorm> norm1;
  sg::nn::Handle<sg::nn::MultiheadAttention> attention;
  sg::nn::Handle<sg::nn::LayerNorm> norm2;
  sg::nn::Handle<sg::nn::Linear> up;
  sg::nn::Handle<sg::nn::Linear> down;
  sg::nn::Handle<sg::nn::Dropout> drop;
};

/// GPT-2: learned positions, pre-norm blocks, and a head tied to the embedding.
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
