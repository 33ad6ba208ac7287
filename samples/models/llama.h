#pragma once

#include "models/decoder.h"

// Llama 2 and 3, Qwen2 and Qwen3. The modules have the names that transformers gives them.
namespace samples {

struct LlamaAttention : sg::nn::Module {
  LlamaAttention(const DecoderConfig& config, sg::nn::Handle<sg::nn::RotaryEmbedding> rotary);
  sg::Tensor forward(const sg::Tensor& x, sg::nn::KeyValueCache* cache) const;

  std::int64_t head_size;
  double dropout;
  sg::nn::Handle<sg::nn::RotaryEmbedding> rotary;
  sg::nn::Handle<sg::nn::Linear> q_proj;
  sg::nn::Handle<sg::nn::Linear> k_proj;
  sg::nn::Handle<sg::nn::Linear> v_proj;
  sg::nn::Handle<sg::nn::Linear> o_proj;
  std::optional<sg::nn::Handle<sg::nn::RMSNorm>> q_norm;
  std::optional<sg::nn::Handle<sg::nn::RMSNorm>> k_norm;
};

struct LlamaBlock : sg::nn::Module {
  LlamaBlock(const DecoderConfig& config, const sg::nn::Handle<sg::nn::RotaryEmbedding>& rotary);
  sg::Tensor forward(sg::Tensor x, sg::nn::KeyValueCache* cache) const;

  sg::nn::Handle<sg::nn::RMSNorm> input_layernorm;
  sg::nn::Handle<LlamaAttention> self_attn;
  sg::nn::Handle<sg::nn::RMSNorm> post_attention_layernorm;
  sg::nn::Handle<sg::nn::GatedMLP> mlp;
  sg::nn::Handle<sg::nn::Dropout> drop;
};

class Llama : public Decoder {
 public:
  explicit Llama(const DecoderConfig& config);

  sg::nn::Handle<sg::nn::Embedding> embed_tokens;
  sg::nn::Handle<sg::nn::RotaryEmbedding> rotary;
  sg::nn::Handle<sg::nn::ModuleList<LlamaBlock>> layers;
  sg::nn::Handle<sg::nn::RMSNorm> norm;
  /// Absent if the head is tied to the embedding.
  std::optional<sg::nn::Handle<sg::nn::Linear>> lm_head;

 protected:
  sg::Tensor embed(const sg::Tensor& ids, std::int64_t first_position) const override;
  sg::Tensor run_block(std::int64_t index, const sg::Tensor& x,
                       sg::nn::KeyValueCache* cache) const override {
    return (*layers)[index](x, cache);
  }
  sg::Tensor normalise(const sg::Tensor& x) const override {
    return norm(x, sg::NormOutput::lowered);
  }
  const sg::Tensor& head_weight() const override {
    return lm_head ? (*lm_head)->weight : embed_tokens->weight;
  }
};

}  // namespace samples
