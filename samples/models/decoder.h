#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "training/require.h"

// What GPT-2 (gpt.h) and Llama (llama.h) have in common: their sizes, and the forward pass from
// token ids to the loss. Start at `Decoder`. Its `forward(ids, targets)` is all that plain training
// calls. The other overloads add a `Stage` for pipelines, and a `Past` for generating.
namespace samples {

/// The sizes and settings of a decoder. The defaults describe a tiny GPT-2 that reads bytes.
struct DecoderConfig {
  std::int64_t vocab = 256;
  /// The most tokens in a sequence.
  std::int64_t positions = 64;
  std::int64_t layers = 4;
  std::int64_t heads = 4;
  /// The features for each token in the residual stream.
  std::int64_t width = 128;
  std::int64_t feed_forward = 0;  ///< an MLP's hidden features; 0 for the family's usual size
  double norm_eps = 1e-5;
  double dropout = 0;
  /// Whether each block runs under `checkpoint`, which recomputes its activations in backward.
  bool recompute = false;
  /// Hugging Face's model_type: gpt2, llama, qwen2 or qwen3.
  std::string family = "gpt2";

  // The fields from here to `padding_id` are for Llama and Qwen. Leave them alone for GPT-2.
  std::int64_t kv_heads = 0;  ///< the heads of keys and values; 0 for as many as `heads`
  std::int64_t head_dim = 0;  ///< the features in one head; 0 for `width / heads`
  sg::nn::RotaryOptions rotary;
  /// Whether the logits are computed with the embedding's matrix.
  bool tied = true;
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  /// Whether an RMSNorm is applied to each head's queries and keys.
  bool head_norms = false;
  /// Looking up this id gives its embedding no gradient, as in transformers.
  std::optional<std::int64_t> padding_id;

  /// The dtype of the residual stream, to which every block adds its output. A 16-bit dtype moves
  /// less memory, but rounds more.
  sg::DType residual = sg::float32;

  /// The text of the config.json that this was read from, if any. An export starts from it, and so
  /// keeps the settings that we do not use.
  std::string source;

  bool is_gpt2() const { return family == "gpt2"; }
  /// The hidden features of a block's feed-forward network, with the default filled in.
  std::int64_t hidden() const;
  std::int64_t key_heads() const { return kv_heads > 0 ? kv_heads : heads; }
  std::int64_t head_size() const { return head_dim > 0 ? head_dim : width / heads; }
  /// The number of parameters, not counting biases and norms.
  double weights() const;
  /// A lower bound on the number of elements that the blocks save for backward, for each token.
  double activations() const;
};

/// What a decoder remembers while it generates: the number of tokens so far, and each block's keys
/// and values for them.
struct Past {
  std::int64_t positions = 0;
  std::vector<sg::nn::KeyValueCache> layers;
};

/// A language model: an embedding, causal blocks, a final norm, and a head, which is the linear
/// layer that makes the logits. A subclass such as `Gpt` defines those parts, and this class runs
/// them in order.
class Decoder : public sg::nn::Module {
 public:
  /// Runs the part of the model that belongs to a pipeline's `stage`. `x` is ids [batch, positions]
  /// on the first stage, and the previous stage's result on the others. The last stage returns the
  /// cross-entropy against `targets`, or without targets the logits [batch, positions, vocab].
  /// Earlier stages return activations [batch, positions, width].
  sg::Tensor forward(const sg::dist::Stage& stage, const sg::Tensor& x,
                     const sg::Tensor& targets = {},
                     sg::Reduction reduction = sg::Reduction::mean) const;
  /// Runs the whole model on ids [batch, positions]. Returns the mean loss, or without targets the
  /// logits.
  sg::Tensor forward(const sg::Tensor& ids, const sg::Tensor& targets = {}) const {
    return forward(sg::dist::Stage(), ids, targets);
  }
  /// For generating: `x` continues the tokens in `past`, and is added to `past`. The last stage
  /// returns the logits [batch, vocab] of the next token.
  sg::Tensor forward(const sg::dist::Stage& stage, const sg::Tensor& x, Past* past) const;

  DecoderConfig config;

 protected:
  explicit Decoder(DecoderConfig config) : config(std::move(config)) {}

  /// Turns ids into features [batch, positions, width]. `first_position` is the number of tokens
  /// before `ids`, which is 0 except while generating.
  virtual sg::Tensor embed(const sg::Tensor& ids, std::int64_t first_position) const = 0;
  /// Runs the block with this index. `cache` is null unless the model is generating.
  virtual sg::Tensor run_block(std::int64_t index, const sg::Tensor& x,
                               sg::nn::KeyValueCache* cache) const = 0;
  /// The norm between the last block and the head.
  virtual sg::Tensor normalise(const sg::Tensor& x) const = 0;
  /// The head's matrix, [vocab, width].
  virtual const sg::Tensor& head_weight() const = 0;

 private:
  /// Runs the embedding, if this is the first stage, and then the stage's blocks.
  sg::Tensor run_stage(const sg::dist::Stage& stage, sg::Tensor x, Past* past) const;
};

}  // namespace samples
