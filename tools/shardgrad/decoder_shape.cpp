#include "decoder_shape.h"

#include <cmath>

#include "hugging_face/config.h"
#include "hugging_face/settings_file.h"

namespace tools {

static double real(std::int64_t size) { return static_cast<double>(size); }

DecoderShape::DecoderShape(const samples::DecoderConfig& config)
    : layers(real(config.layers)),
      width(real(config.width)),
      vocab(real(config.vocab)),
      positions(config.is_gpt2() ? real(config.positions) : INFINITY),
      heads(real(config.heads)),
      key_heads(real(config.key_heads())),
      queries(config.is_gpt2() ? width : heads * real(config.head_size())),
      keys(config.is_gpt2() ? width : key_heads * real(config.head_size())),
      hidden(real(config.hidden())),
      is_gpt2(config.is_gpt2()),
      has_head_norms(config.head_norms),
      block(width * (2 * queries + 2 * keys + (is_gpt2 ? 2 : 3) * hidden)),
      root(is_gpt2 ? (positions + 2) * width : width),
      tables((config.tied ? 1 : 2) * vocab * width) {
  root += tables;
  if (is_gpt2) {
    block += 9 * width + hidden;
    return;
  }
  block += 2 * width;
  if (config.qkv_bias) block += queries + 2 * keys;
  if (config.out_bias) block += width;
  if (config.mlp_bias) block += 2 * hidden + width;
  if (config.head_norms) block += 2 * real(config.head_size());
}

bool DecoderShape::can_split(double tp) const {
  return std::fmod(heads, tp) == 0 && std::fmod(hidden, tp) == 0;
}

DecoderShape DecoderShape::part_for(double tp) const {
  DecoderShape part = *this;
  part.shares_keys = std::fmod(key_heads, tp) != 0;
  // Norms, and the biases of the layers that are split by rows, stay whole on every rank.
  const double whole = (is_gpt2 ? 6 : 2) * width + (part.shares_keys ? 2 * keys * width : 0);
  part.block = whole + (block - whole) / tp;
  part.vocab = std::ceil(vocab / tp);
  part.tables = tables / vocab * part.vocab;
  part.root += part.tables - tables;
  for (double* size : {&part.heads, &part.queries, &part.hidden}) *size /= tp;
  if (!part.shares_keys) {
    part.key_heads /= tp;
    part.keys /= tp;
  }
  return part;
}

DecoderShape read_decoder_shape(const std::filesystem::path& path) {
  const samples::hugging_face::SettingsFile file(is_directory(path) ? path / "config.json" : path);
  return DecoderShape(samples::hugging_face::read_sizes(file));
}

}  // namespace tools
