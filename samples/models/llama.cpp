#include "models/llama.h"

namespace samples {

namespace nn = sg::nn;

LlamaAttention::LlamaAttention(const DecoderConfig& config, nn::Handle<nn::RotaryEmbedding> rotary)
    : head_size(config.head_size()),
      dropout(config.dropout),
      rotary(std::move(rotary)),
      q_proj(add<nn::Linear>("q_proj", config.width, config.heads * head_size, config.qkv_bias)),
      k_proj(
          add<nn::Linear>("k_proj", config.width, config.key_heads() * head_size, config.qkv_bias)),
      v_proj(
          add<nn::Linear>("v_proj", config.width, config.key_heads() * head_size, config.qkv_bias)),
      o_proj(add<nn::Linear>("o_proj", config.heads * head_size, config.width, config.out_bias)) {
  if (!config.head_norms) return;
  q_norm.emplace(add<nn::RMSNorm>("q_norm", head_size, config.norm_eps));
  k_norm.emplace(add<nn::RMSNorm>("k_norm", head_size, config.norm_eps));
}

sg::Tensor LlamaAttention::forward(const sg::Tensor& x, nn::KeyValueCache* cache) const {
  const auto in_heads = [&](const nn::Handle<nn::Linear>& projection,
                            const std::optional<nn::Handle<nn::RMSNorm>>& norm) {
    const sg::Tensor heads = projection(x).view({x.size(0), x.size(1), -1, head_size});
    return (norm ? (*norm)(heads, sg::NormOutput::lowered) : heads).transpose(1, 2);
  };
  const std::int64_t first = cache != nullptr ? cache->size() : 0;
  const sg::Tensor query = rotary(in_heads(q_proj, q_norm), first);
  const sg::Tensor key = rotary(in_heads(k_proj, k_norm), first);
  const sg::Tensor value = in_heads(v_proj, {});
  const sg::Tensor mixed =
      cache != nullptr
          ? cache->attend(query, key, value)
          : sg::scaled_dot_product_attention(
                query, key, value,
                {.dropout_p = training() ? dropout : 0, .is_causal = true, .enable_gqa = true});
  return o_proj(mixed.transpose(1, 2).flatten(2));
}

LlamaBlock::LlamaBlock(const DecoderConfig& config, const nn::Handle<nn::RotaryEmbedding>& rotary)
    : input_layernorm(add<nn::RMSNorm>("input_layernorm", config.width, config.norm_eps)),
      self_attn(add<LlamaAttention>("self_attn", config, rotary)),
      post_attention_layernorm(
          add<nn::RMSNorm>("post_attention_layernorm", config.width, config.norm_eps)),
      mlp(add<nn::GatedMLP>("mlp", config.width, config.hidden(), config.mlp_bias)),
      drop(add<nn::Dropout>("drop", config.dropout)) {}

sg::Tensor LlamaBlock::forward(sg::Tensor x, nn::KeyValueCache* cache) const {
  x = x + drop(self_attn(input_layernorm(x, sg::NormOutput::lowered), cache));
  return x + drop(mlp(post_attention_layernorm(x, sg::NormOutput::lowered)));
}

Llama::Llama(const DecoderConfig& config)
    : Decoder(config),
      embed_tokens(add<nn::Embedding>("embed_tokens", config.vocab, config.width)),
      rotary(add<nn::RotaryEmbedding>("rotary", config.head_size(), config.rotary)),
      layers(add<nn::ModuleList<LlamaBlock>>("layers", config.layers, config, rotary)),
      norm(add<nn::RMSNorm>("norm", config.width, config.norm_eps)) {
  if (!config.tied) lm_head.emplace(add<nn::Linear>("lm_head", config.width, config.vocab, false));
  for (const auto& [name, parameter] : named_parameters()) {
    if (parameter.dim() == 2) nn::init::normal_(parameter, 0, 0.02);
    if (name.ends_with(".bias")) nn::init::zeros_(parameter);
  }
}

sg::Tensor Llama::embed(const sg::Tensor& ids, std::int64_t /*first_position*/) const {
  sg::Tensor x = embed_tokens(ids);
  if (!config.padding_id || !x.requires_grad()) return x;
  // Detaching the padding's positions keeps their gradient from the embedding.
  return sg::where((ids == *config.padding_id).unsqueeze(-1), x.detach(), x);
}

}  // namespace samples
