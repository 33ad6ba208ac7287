#include "decoder_shape.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "text/files.h"
#include "training/require.h"

namespace tools {
namespace {

using samples::require;

class ModelConfig {
 public:
  explicit ModelConfig(const std::filesystem::path& file)
      : file_(file), json_(samples::read_json(file)) {}

  nlohmann::json get(const char* key) const { return json_.value(key, nlohmann::json()); }
  double size(const char* key, std::optional<double> absent = {}) const {
    const nlohmann::json value = get(key);
    if (value.is_null() && absent) return *absent;
    require(value.is_number_integer() && value > 0,
            "{}: {} must be a positive whole number, got {}", file_, key, value.dump());
    return value.get<double>();
  }
  bool flag(const char* key, bool absent = false) const {
    const nlohmann::json value = get(key);
    require(value.is_null() || value.is_boolean(), "{}: {} must be true or false, got {}", file_,
            key, value.dump());
    return value.is_null() ? absent : value.get<bool>();
  }

 private:
  std::string file_;
  nlohmann::json json_;
};

/// transformers takes two names for most sizes. The defaults are those of the 124M model.
DecoderShape read_gpt2(const ModelConfig& config) {
  const double width = config.size("hidden_size", config.size("n_embd", 768));
  DecoderShape shape =
      gpt2_shape(config.size("num_hidden_layers", config.size("n_layer", 12)), width,
                 config.size("n_inner", 4 * width),
                 config.size("max_position_embeddings", config.size("n_positions", 1024)),
                 config.size("vocab_size", 50257));
  if (!config.flag("tie_word_embeddings", true)) shape.root += shape.vocab * width;
  return shape;
}

/// RMSNorm, rotary positions, grouped heads and a gated feed-forward.
DecoderShape read_llama(const ModelConfig& config, const std::string& family) {
  const double width = config.size("hidden_size");
  const double hidden = config.size("intermediate_size");
  const double vocab = config.size("vocab_size");
  const double heads = config.size("num_attention_heads");
  const double head = config.size("head_dim", family == "qwen3" ? 128 : std::floor(width / heads));
  const double queries = heads * head;
  const double keys = config.size("num_key_value_heads", heads) * head;

  const double kept = 2 * width + 2 * queries + 2 * keys + 4 * hidden;
  double block = width * (2 * queries + 2 * keys + 3 * hidden + 2);
  if (family == "qwen2") {
    block += queries + 2 * keys;  // biases
  } else if (config.flag("attention_bias")) {
    block += queries + 2 * keys + width;
  }
  if (family == "llama" && config.flag("mlp_bias")) block += 2 * hidden + width;
  if (family == "qwen3") block += 2 * head;  // the norms of queries and keys
  const double embeddings = config.flag("tie_word_embeddings") ? 1 : 2;
  return {.layers = config.size("num_hidden_layers"),
          .width = width,
          .vocab = vocab,
          .positions = INFINITY,
          .block = block,
          .root = (embeddings * vocab + 1) * width,
          .kept_per_token = kept};
}

}  // namespace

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
  const std::filesystem::path file = is_directory(path) ? path / "config.json" : path;
  const ModelConfig config(file);
  const nlohmann::json family = config.get("model_type");
  if (family.is_null() || family == "gpt2") return read_gpt2(config);
  require(family == "llama" || family == "qwen2" || family == "qwen3",
          "{}: model_type is {}, but the planner knows only gpt2, llama, qwen2 and qwen3; give "
          "--params instead",
          file.string(), family.dump());
  return read_llama(config, family);
}

}  // namespace tools
