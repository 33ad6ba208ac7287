#include "decoder_shape.h"

#include <cmath>

#include "hugging_face/config.h"
#include "hugging_face/settings_file.h"

namespace tools {

DecoderShape gpt2_shape(double layers, double width, double hidden, double positions,
                        double vocab) {
  return {.layers = layers,
          .width = width,
          .vocab = vocab,
          .positions = positions,
          .block = width * (4 * width + 2 * hidden + 9) + hidden,
          .root = (vocab + positions + 2) * width,
          .kept_per_token = 6 * width + 2 * hidden};
}

DecoderShape read_decoder_shape(const std::filesystem::path& path) {
  const samples::hugging_face::SettingsFile file(is_directory(path) ? path / "config.json" : path);
  const samples::DecoderConfig config = samples::hugging_face::read_sizes(file);
  const auto real = [](std::int64_t size) { return static_cast<double>(size); };
  const double layers = real(config.layers);
  const double width = real(config.width);
  const double hidden = real(config.hidden());
  const double vocab = real(config.vocab);
  const double own_head = config.tied ? 0 : vocab * width;
  if (config.is_gpt2()) {
    DecoderShape shape = gpt2_shape(layers, width, hidden, real(config.positions), vocab);
    shape.root += own_head;
    return shape;
  }
  const double queries = real(config.heads * config.head_size());
  const double keys = real(config.key_heads() * config.head_size());
  double block = width * (2 * queries + 2 * keys + 3 * hidden + 2);
  if (config.qkv_bias) block += queries + 2 * keys;
  if (config.out_bias) block += width;
  if (config.mlp_bias) block += 2 * hidden + width;
  if (config.head_norms) block += 2 * real(config.head_size());
  return {.layers = layers,
          .width = width,
          .vocab = vocab,
          .positions = INFINITY,
          .block = block,
          .root = (vocab + 1) * width + own_head,
          .kept_per_token = 2 * width + 2 * queries + 2 * keys + 3 * hidden};
}

}  // namespace tools
