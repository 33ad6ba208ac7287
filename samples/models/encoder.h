#pragma once

#include <cstdint>

#include "training/require.h"

namespace samples {

struct EncoderConfig {
  std::int64_t vocab = 10000;
  std::int64_t width = 512;
  std::int64_t heads = 8;
  std::int64_t layers = 6;
  std::int64_t feed_forward = 2048;
  std::int64_t positions = 0;  ///< the sequence's length; 0 for no position embedding
  double dropout = 0;
  bool recompute = false;
};

/// An embedding, post-norm encoder blocks and a linear head.
struct Encoder : sg::nn::Module {
  using Blocks = sg::nn::ModuleList<sg::nn::TransformerEncoderLayer>;

  explicit Encoder(const EncoderConfig& config) : config(config) {
    if (config.positions > 0) sg::nn::init::normal_(positions);
  }

  /// Runs a pipeline stage's part of the model. The first stage takes ids. The last stage returns
  /// the mean loss, or without targets the logits.
  sg::Tensor forward(const sg::dist::Stage& stage, sg::Tensor x,
                     const sg::Tensor& targets = {}) const {
    if (stage.first) x = positions.defined() ? embedding(x) + positions : embedding(x);
    for (std::int64_t i = 0; i < blocks->size(); ++i) {
      if (stage.has(i)) x = config.recompute ? sg::checkpoint((*blocks)[i], x) : (*blocks)[i](x);
    }
    if (!stage.last) return x;
    return targets.defined() ? sg::linear_cross_entropy(x, head->weight, targets, head->bias)
                             : head(x);
  }

  static sg::dist::TensorPlan tensor_plan() {
    using enum sg::dist::TensorSplit;
    return {{"embedding", vocabulary},
            {"blocks.*.self_attn", heads},
            {"blocks.*.linear1", columns},
            {"blocks.*.linear2", rows},
            {"head", vocabulary}};
  }
  static sg::dist::PipelinePlan pipeline_plan() {
    return {.before = {"positions", "embedding"}, .blocks = "blocks", .after = {"head"}};
  }
  static sg::dist::SequencePlan sequence_plan() { return {.after = {"embedding"}}; }

  EncoderConfig config;
  sg::Tensor& positions = config.positions > 0
                              ? add_parameter("positions", {config.positions, config.width})
                              : add_parameter("positions", sg::Tensor());
  sg::nn::Handle<sg::nn::Embedding> embedding =
      add<sg::nn::Embedding>("embedding", config.vocab, config.width);
  sg::nn::Handle<Blocks> blocks =
      add<Blocks>("blocks", config.layers, config.width, config.heads,
                  sg::nn::TransformerEncoderLayerOptions{.dim_feedforward = config.feed_forward,
                                                         .dropout = config.dropout});
  sg::nn::Handle<sg::nn::Linear> head = add<sg::nn::Linear>("head", config.width, config.vocab);
};

}  // namespace samples
