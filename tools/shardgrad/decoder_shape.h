#pragma once

#include <filesystem>

namespace tools {

/// What the planner needs to know of a Transformer decoder.
struct DecoderShape {
  double layers;
  double width;
  double vocab;
  /// The longest context; infinite with rotary positions.
  double positions;
  /// The parameters of one block, and of all that is outside the blocks.
  double block;
  double root;
  /// Elements that a block keeps for backward, beside the residual stream.
  double kept_per_token;

  double parameters() const { return root + layers * block; }
};

DecoderShape gpt2_shape(double layers, double width, double hidden, double positions, double vocab);

/// From the config.json of a GPT-2, Llama, Qwen2 or Qwen3, or from the folder that holds it.
DecoderShape read_decoder_shape(const std::filesystem::path& path);

}  // namespace tools
