#include "models/gpt.h"

#include <cmath>

namespace samples {

namespace nn = sg::nn;

constexpr double weight_deviation = 0.02;

double GptConfig::weights() const {
  return static_cast<double>(width) *
         static_cast<double>(vocab + positions + layers * (4 * width + 2 * hidden()));
}

double GptConfig::activations() const {
  return static_cast<double>(layers * (recompute ? width : 6 * width + hidden()));
}

GptBlock::GptBlock(const GptConfig& config)
    : norm1(add<nn::LayerNorm>("norm1", config.width, config.norm_eps)),
      attention(
          add<nn::MultiheadAttention>("attention", config.width, config.heads, config.dropout)),
      norm2(add<nn::LayerNorm>("norm2", config.width, config.norm_eps)),
      up(add<nn::Linear>("up", config.width, config.hidden())),
      down(add<nn::Linear>("down", config.hidden(), config.width)),
      drop(add<nn::Dropout>("drop", config.dropout)) {
  // The projections into the residual stream start smaller, because every block adds two.
  const double residual_deviation = weight_deviation / std::sqrt(2 * config.layers);
  nn::init::normal_(attention->in_proj_weight, 0, weight_deviation);
  nn::init::normal_(attention->out_proj->weight, 0, residual_deviation);
  nn::init::normal_(up->weight, 0, weight_deviation);
  nn::init::normal_(down->weight, 0, residual_deviation);
  nn::init::zeros_(up->bias);
  nn::init::zeros_(down->bias);
}

sg::Tensor GptBlock::forward(sg::Tensor x) const {
  const sg::Tensor normed = norm1(x, sg::NormOutput::lowered);
  x = x + drop(attention(normed, normed, normed, nn::AttentionMasks{.is_causal = true}));
  return x + drop(down(up(norm2(x, sg::NormOutput::lowered), sg::Activation::gelu_tanh)));
}

Gpt::Gpt(const GptConfig& config)
    : config(config),
      tokens(add<nn::Embedding>("tokens", config.vocab, config.width)),
      positions(add<nn::Embedding>("positions", config.positions, config.width)),
      drop(add<nn::Dropout>("drop", config.dropout)),
      blocks(add<nn::ModuleList<GptBlock>>("blocks", config.layers, config)),
      norm(add<nn::LayerNorm>("norm", config.width, config.norm_eps)) {
  nn::init::normal_(tokens->weight, 0, weight_deviation);
  nn::init::normal_(positions->weight, 0, weight_deviation);
}

sg::Tensor Gpt::forward(const sg::dist::Stage& stage, sg::Tensor x,
                        const sg::Tensor& targets) const {
  if (stage.first) x = drop(tokens(x) + positions(sg::arange(x.size(1), {.device = x.device()})));
  for (std::int64_t i = 0; i < blocks->size(); ++i) {
    if (stage.has(i)) x = config.recompute ? sg::checkpoint((*blocks)[i], x) : (*blocks)[i](x);
  }
  if (!stage.last) return x;
  x = norm(x, sg::NormOutput::lowered);
  return targets.defined() ? sg::linear_cross_entropy(x, tokens->weight, targets)
                           : sg::linear(x, tokens->weight);
}

sg::dist::TensorPlan Gpt::tensor_plan() {
  using enum sg::dist::TensorSplit;
  return {{"tokens", vocabulary},
          {"blocks.*.attention", heads},
          {"blocks.*.up", columns},
          {"blocks.*.down", rows}};
}

sg::dist::PipelinePlan Gpt::pipeline_plan() {
  return {.before = {"tokens", "positions"}, .blocks = "blocks", .after = {"norm", "tokens"}};
}

}  // namespace samples
