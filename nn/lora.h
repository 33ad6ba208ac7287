#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardgrad/nn/module.h"

// Low-rank adaptation, as in peft: a layer computes with weight + scale b a, and trains a and b.
namespace shardgrad::nn {

struct LoraOptions {
  std::int64_t rank = 8;
  /// The scale is alpha / rank. By default alpha is twice the rank.
  std::optional<double> alpha;
  /// Of an adapter's input.
  double dropout = 0;
  /// Each is a layer's path, or the end of one after a dot. The packed projection of a
  /// `MultiheadAttention` counts as its child "in_proj". Empty means every such layer.
  std::vector<std::string> targets;
};

/// Its tensors are the model's parameters, so they are divided among the ranks as the model is.
struct Adapter {
  std::string path;
  Tensor weight;  ///< [out, in]
  Tensor a;       ///< [rank, in]
  Tensor b;       ///< [out, rank]
  double scale = 1;

  /// All of weight + scale b a, in at least float32. Every rank must call this.
  Tensor merged_weight() const;
};

/// Freezes the model, and gives the `Linear`s and packed projections that `targets` names the
/// parameters lora_a and lora_b (in_proj_lora_a and in_proj_lora_b). Call it before the model is
/// split or wrapped. From then on, a product with such a weight outside its layer throws.
void add_lora(Module& model, const LoraOptions& options = {});

/// In the order of the model's parameters.
std::vector<Adapter> adapters_of(const Module& model);

/// Adds the updates to the weights and removes the adapters. The model stays frozen. Every rank
/// must call this. It changes nothing if it refuses.
void merge_lora(Module& model);

}  // namespace shardgrad::nn
