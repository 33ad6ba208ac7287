#pragma once

#include <cstdint>

#include "training/require.h"

namespace samples {

struct GptConfig {
  std::int64_t vocab = 256;
  std::int64_t positions = 64;
  std::int64_t layers = 4;
  std::int64_t heads = 4;
  std::int64_t width = 128;
  std::int64_t feed_forward = 0;  ///< 0 for four times the width
  double norm_eps = 1e-5;
  double dropout = 0;
  bool recompute = false;

  std::int64_t hidden() const { return feed_forward > 0 ? feed_forward : 4 * width; }
  /// Without biases and norms.
  double weights() const;
  /// The least that one position keeps for backward, in elements.
  double activations() const;
};

struct GptBlock : sg::nn::Module {
  explicit GptBlock(const GptConfig& config);
  sg::Tensor forward(sg::Tensor x) const;

  sg::nn::Handle<sg::nn::LayerNorm> norm1;
  sg::nn::Handle<sg::nn::MultiheadAttention> attention;
  sg::nn::Handle<sg::nn::LayerNorm> norm2;
  sg::nn::Handle<sg::nn::Linear> up;
  sg::nn::Handle<sg::nn::Linear> down;
  sg::nn::Handle<sg::nn::Dropout> drop;
};

/// GPT-2: learned positions, pre-norm blocks, and a head tied to the embedding.
struct Gpt : sg::nn::Module {
  explicit Gpt(const GptConfig& config);
  /// Logits [batch, positions, vocab] for ids [batch, positions].
  sg::Tensor forward(const sg::Tensor& ids) const { return forward({}, ids, {}); }
  sg::Tensor forward(const sg::Tensor& ids, const sg::Tensor& targets) const {
    return forward({}, ids, targets);
  }
  /// The first stage takes ids. The last gives the mean loss, or without targets the logits.
  sg::Tensor forward(const sg::dist::Stage& stage, sg::Tensor x,
                     const sg::Tensor& targets = {}) const;

  static sg::dist::TensorPlan tensor_plan();
  static sg::dist::PipelinePlan pipeline_plan();

  GptConfig config;
  sg::nn::Handle<sg::nn::Embedding> tokens;
  sg::nn::Handle<sg::nn::Embedding> positions;
  sg::nn::Handle<sg::nn::Dropout> drop;
  sg::nn::Handle<sg::nn::ModuleList<GptBlock>> blocks;
  sg::nn::Handle<sg::nn::LayerNorm> norm;
};

}  // namespace samples
