#include "models/gpt.h"

#include <cmath>

// GPT-2's initial weights, and the forward passes of a block and of the embedding. In the
// constructors, `add` makes a child module and registers it under the name that its parameters
// carry, as in "blocks.0.up.weight".
namespace samples {

namespace nn = sg::nn;

constexpr double weight_deviation = 0.02;

GptBlock::GptBlock(const DecoderConfig& config)
    : norm1(add<nn::LayerNorm>("norm1", config.width, config.norm_eps)),
      attention(
          add<nn::MultiheadAttention>("attention", config.width, config.heads, config.dropout)),
      norm2(add<nn::LayerNorm>("norm2", config.width, config.norm_eps)),
      up(add<nn::Linear>("up", config.width, config.hidden())),
      down(add<nn::Linear>("down", config.hidden(), config.width)),
      drop(add<nn::Dropout>("drop", config.dropout)) {
  // Every block adds two outputs to the residual stream. The layers that make them start smaller by
  // sqrt(2 * layers), so that the variance of their sum does not grow with the depth.
  const double residual_deviation = weight_deviation / std::sqrt(2 * config.layers);
  nn::init::normal_(attention->in_proj_weight, 0, weight_deviation);
  nn::init::normal_(attention->out_proj->weight, 0, residual_deviation);
  nn::init::normal_(up->weight, 0, weight_deviation);
  nn::init::normal_(down->weight, 0, residual_deviation);
  nn::init::zeros_(up->bias);
  nn::init::zeros_(down->bias);
}

sg::Tensor GptBlock::forward(sg::Tensor x, nn::KeyValueCache* cache) const {
  // Under autocast, `lowered` has a norm return the 16-bit dtype that the next matrix product needs
  // anyway. Without autocast it changes nothing.
  const sg::Tensor normed = norm1(x, sg::NormOutput::lowered);
  x = x + drop(cache != nullptr
                   ? attention(normed, *cache)
                   : attention(normed, normed, normed, nn::AttentionMasks{.is_causal = true}));
  return x + drop(down(up(norm2(x, sg::NormOutput::lowered), sg::Activation::gelu_tanh)));
}

Gpt::Gpt(const DecoderConfig& config)
    : Decoder(config),
      tokens(add<nn::Embedding>("tokens", config.vocab, config.width)),
      positions(add<nn::Embedding>("positions", config.positions, config.width)),
      drop(add<nn::Dropout>("drop", config.dropout)),
      blocks(add<nn::ModuleList<GptBlock>>("blocks", config.layers, config)),
      norm(add<nn::LayerNorm>("norm", config.width, config.norm_eps)) {
  nn::init::normal_(tokens->weight, 0, weight_deviation);
  nn::init::normal_(positions->weight, 0, weight_deviation);
}

sg::Tensor Gpt::embed(const sg::Tensor& ids, std::int64_t first_position) const {
  const sg::Tensor places =
      sg::arange(first_position, first_position + ids.size(1), 1, {.device = ids.device()});
  return drop(tokens(ids) + positions(places));
}

}  // namespace samples
