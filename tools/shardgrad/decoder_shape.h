#pragma once

#include <filesystem>

#include "models/decoder.h"

namespace tools {

/// What the planner needs to know of a Transformer decoder, or of one rank's part of it.
struct DecoderShape {
  explicit DecoderShape(const samples::DecoderConfig& config);

  double parameters() const { return root + layers * block; }
  bool can_split(double tp) const;
  /// The part of the model that each of `tp` ranks has under the tensor plans of models/plans.cpp.
  DecoderShape part_for(double tp) const;

  double layers;
  double width;
  double vocab;
  /// The longest context; infinite with rotary positions.
  double positions;
  double heads;
  double key_heads;
  /// Features for each token: of the queries, of the keys, and in the feed-forward network.
  double queries;
  double keys;
  double hidden;
  bool is_gpt2;
  bool has_head_norms;
  /// Numbers of parameters: `block` in one block, `root` outside the blocks, and `tables` in the
  /// token embedding and the head, which are part of `root`.
  double block;
  double root;
  double tables;
  /// Whether the tensor-parallel ranks cannot divide the heads of keys evenly, so that each rank
  /// computes all of them.
  bool shares_keys = false;
};

/// From the config.json of a GPT-2, Llama, Qwen2 or Qwen3, or from the folder that holds it.
DecoderShape read_decoder_shape(const std::filesystem::path& path);

}  // namespace tools
