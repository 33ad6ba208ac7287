#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "training/require.h"

namespace samples {

struct DecoderConfig {
  std::int64_t vocab = 256;
  std::int64_t positions = 64;
  std::int64_t layers = 4;
  std::int64_t heads = 4;
  std::int64_t width = 128;
  std::int64_t feed_forward = 0;  ///< 0 for the family's usual size
  double norm_eps = 1e-5;
  double dropout = 0;
  bool recompute = false;
  /// Hugging Face's model_type: gpt2, llama, qwen2 or qwen3. GPT-2 has none of the rest.
  std::string family = "gpt2";

  std::int64_t kv_heads = 0;  ///< 0 for as many as `heads`
  std::int64_t head_dim = 0;  ///< 0 for `width / heads`
  sg::nn::RotaryOptions rotary;
  bool tied = true;
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  /// An RMSNorm on each head's queries and keys.
  bool head_norms = false;
  /// Looking up this id gives its embedding no gradient, as in transformers.
  std::optional<std::int64_t> padding_id;

  /// The dtype of the stream that the blocks add to. Sixteen bits move less memory, and round more.
  sg::DType residual = sg::float32;

  /// The config.json that this came from, so that an export keeps the settings that we do not use.
  std::string source;

  bool is_gpt2() const { return family == "gpt2"; }
  std::int64_t hidden() const;
  std::int64_t key_heads() const { return kv_heads > 0 ? kv_heads : heads; }
  std::int64_t head_size() const { return head_dim > 0 ? head_dim : width / heads; }
  /// Without biases and norms.
  double weights() const;
  /// The least that one position keeps for backward, in elements.
  double activations() const;
};

/// What a decoder remembers of the tokens so far, while it generates.
struct Past {
  std::int64_t positions = 0;
  std::vector<sg::nn::KeyValueCache> layers;
};

/// A language model: an embedding, causal blocks, a norm and a head. A family defines those parts,
/// and this class runs them. The first stage of a pipeline takes ids [batch, positions].
class Decoder : public sg::nn::Module {
 public:
  /// The loss, or without targets the logits [batch, positions, vocab].
  sg::Tensor forward(const sg::dist::Stage& stage, const sg::Tensor& x,
                     const sg::Tensor& targets = {},
                     sg::Reduction reduction = sg::Reduction::mean) const;
  sg::Tensor forward(const sg::Tensor& ids, const sg::Tensor& targets = {}) const {
    return forward(sg::dist::Stage(), ids, targets);
  }
  /// The logits [batch, vocab] of the token that follows `past` and then `x`, which joins it.
  sg::Tensor forward(const sg::dist::Stage& stage, const sg::Tensor& x, Past* past) const;

  DecoderConfig config;

 protected:
  explicit Decoder(DecoderConfig config) : config(std::move(config)) {}

  virtual sg::Tensor embed(const sg::Tensor& ids, std::int64_t first_position) const = 0;
  /// `cache` is null unless it is generating.
  virtual sg::Tensor run_block(std::int64_t index, const sg::Tensor& x,
                               sg::nn::KeyValueCache* cache) const = 0;
  virtual sg::Tensor normalise(const sg::Tensor& x) const = 0;
  /// [vocab, width]
  virtual const sg::Tensor& head_weight() const = 0;

 private:
  sg::Tensor run_stage(const sg::dist::Stage& stage, sg::Tensor x, Past* past) const;
};

}  // namespace samples
