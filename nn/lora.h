#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardgrad/nn/module.h"

// Low-rank adaptation, as in peft: a layer computes with weight + scale b a, and trains a and b.
namespace shardgrad::nn {

/// Which layers `add_lora` adapts, and how.
struct LoraOptions {
  /// The inner size of the product b a, and so the highest rank that the update can have.
  std::int64_t rank = 8;
  /// The scale is alpha / rank. By default alpha is twice the rank.
  std::optional<double> alpha;
  /// The probability of dropout on an adapter's input.
  double dropout = 0;
  /// The layers to adapt. Each target is a layer's path, or the end of a path after a dot. The
  /// packed projection of a `MultiheadAttention` counts as its child "in_proj". An empty list means
  /// every `Linear` and every packed projection.
  std::vector<std::string> targets;
};

/// One adapted layer, which computes with weight + scale b a. The tensors are the model's own
/// parameters, so they are divided among the ranks as the model is.
struct Adapter {
  std::string path;  ///< the layer's path in the model
  Tensor weight;     ///< [out, in]
  Tensor a;          ///< [rank, in]
  Tensor b;          ///< [out, rank]
  double scale = 1;  ///< alpha / rank

  /// The whole matrix weight + scale b a, in at least float32. Every rank must call this.
  Tensor merged_weight() const;
};

/// Freezes the model, and gives the `Linear`s and packed projections that `targets` names the
/// parameters lora_a and lora_b (in_proj_lora_a and in_proj_lora_b). Call it before the model is
/// split or wrapped. From then on, a product with such a weight outside its layer throws.
void add_lora(Module& model, const LoraOptions& options = {});

/// The model's adapters, in the order of its parameters.
std::vector<Adapter> adapters_of(const Module& model);

/// Adds the updates to the weights and removes the adapters. The model stays frozen. Every rank
/// must call this. If the model cannot be merged, it throws before changing anything.
void merge_lora(Module& model);

}  // namespace shardgrad::nn
