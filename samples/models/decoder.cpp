#include "models/decoder.h"

// The forward pass that all families share: `run_stage` runs the embedding and the blocks, and
// `forward` adds the final norm and the head. Without a pipeline, the one stage is both first and
// last, and has every block.
namespace samples {

std::int64_t DecoderConfig::hidden() const {
  if (feed_forward > 0) return feed_forward;
  // Llama's gated network has three matrices where GPT-2's has two. So at 8/3 of the width, it has
  // as many weights as GPT-2's has at 4 times the width.
  return is_gpt2() ? 4 * width : (width + 2) / 3 * 8;
}

double DecoderConfig::weights() const {
  const auto real = [](std::int64_t size) { return static_cast<double>(size); };
  const double block =
      2 * real(heads + key_heads()) * real(head_size()) + (is_gpt2() ? 2 : 3) * real(hidden());
  return real(width) *
         (real((tied ? 1 : 2) * vocab + (is_gpt2() ? positions : 0)) + real(layers) * block);
}

double DecoderConfig::activations() const {
  const std::int64_t block = 2 * width + 2 * (heads + key_heads()) * head_size() + hidden();
  return static_cast<double>(layers) * static_cast<double>(recompute ? width : block);
}

sg::Tensor Decoder::run_stage(const sg::dist::Stage& stage, sg::Tensor x, Past* past) const {
  if (stage.first) x = embed(x, past != nullptr ? past->positions : 0);
  if (config.residual != sg::float32) x = x.to(config.residual);
  for (std::int64_t i = 0; i < config.layers; ++i) {
    if (!stage.has(i)) continue;
    sg::nn::KeyValueCache* cache = past != nullptr ? &past->layers[i] : nullptr;
    const auto block = [=, this](const sg::Tensor& input) { return run_block(i, input, cache); };
    x = config.recompute ? sg::checkpoint(block, x) : block(x);
  }
  return x;
}

sg::Tensor Decoder::forward(const sg::dist::Stage& stage, const sg::Tensor& x,
                            const sg::Tensor& targets, sg::Reduction reduction) const {
  sg::Tensor features = run_stage(stage, x, nullptr);
  if (!stage.last) return features;
  features = normalise(features);
  if (!targets.defined()) return sg::linear(features, head_weight());
  // This is `cross_entropy` of the logits above, but need not hold all the logits at once.
  return sg::linear_cross_entropy(features, head_weight(), targets, {}, {.reduction = reduction});
}

sg::Tensor Decoder::forward(const sg::dist::Stage& stage, const sg::Tensor& x, Past* past) const {
  past->layers.resize(config.layers);
  const sg::Tensor features = run_stage(stage, x, past);
  past->positions += x.size(1);
  return stage.last ? sg::linear(normalise(features.select(1, -1)), head_weight()) : features;
}

}  // namespace samples
