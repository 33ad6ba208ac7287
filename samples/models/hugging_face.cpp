#include "models/hugging_face.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "text/files.h"
#include "training/saving.h"

namespace samples::hugging_face {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

struct Weight {
  std::string name;
  sg::Tensor parameter;
  bool transposed = false;  // GPT-2 stores its linear layers as [in, out]

  sg::Tensor flip(const sg::Tensor& tensor) const {
    return transposed ? tensor.transpose(0, 1) : tensor;
  }
};

std::vector<Weight> weights_of(const Gpt& model) {
  std::vector<Weight> weights{{"wte.weight", model.tokens->weight},
                              {"wpe.weight", model.positions->weight}};
  const auto add = [&](const std::string& name, const sg::Tensor& weight, const sg::Tensor& bias) {
    weights.push_back({name + ".weight", weight, weight.dim() == 2});
    weights.push_back({name + ".bias", bias});
  };
  for (std::int64_t layer = 0; layer < model.blocks->size(); ++layer) {
    const GptBlock& block = *(*model.blocks)[layer];
    const std::string prefix = fmt::format("h.{}.", layer);
    add(prefix + "ln_1", block.norm1->weight, block.norm1->bias);
    add(prefix + "attn.c_attn", block.attention->in_proj_weight, block.attention->in_proj_bias);
    add(prefix + "attn.c_proj", block.attention->out_proj->weight, block.attention->out_proj->bias);
    add(prefix + "ln_2", block.norm2->weight, block.norm2->bias);
    add(prefix + "mlp.c_fc", block.up->weight, block.up->bias);
    add(prefix + "mlp.c_proj", block.down->weight, block.down->bias);
  }
  add("ln_f", model.norm->weight, model.norm->bias);
  return weights;
}

/// Settings that would make it another model than ours. An absent one has the first value listed.
void check_architecture(const Json& config, const fs::path& path) {
  const std::vector<std::pair<const char*, std::vector<Json>>> supported{
      {"model_type", {"gpt2"}},
      {"activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"}},
      {"scale_attn_weights", {true}},
      {"scale_attn_by_inverse_layer_idx", {false}},
      {"add_cross_attention", {false}},
      {"tie_word_embeddings", {true}}};
  for (const auto& [key, values] : supported) {
    const Json value = config.value(key, values[0]);
    require(std::ranges::count(values, value) > 0, "{}: {} is {}, but only {} is supported",
            path.string(), key, value.dump(), values[0].dump());
  }
}

}  // namespace

GptConfig read_config(const fs::path& folder, GptConfig config) {
  const fs::path path = folder / "config.json";
  const auto shallow = [&](int depth, Json::parse_event_t /*event*/, const Json& /*value*/) {
    require(depth < 64, "{} is nested too deeply", path.string());
    return true;
  };
  const Json json = Json::parse(read_file(path), shallow, false);
  require(json.is_object(), "{} is not a JSON object", path.string());
  check_architecture(json, path);

  // The defaults are those of the published 124M model.
  const auto size = [&](const char* key, std::int64_t absent) {
    const Json value = json.value(key, Json());
    if (value.is_null()) return absent;
    require(value.is_number_integer() && value > 0 && value < 1 << 24,
            "{}: {} must be a positive whole number below 2^24, got {}", path.string(), key,
            value.dump());
    return value.get<std::int64_t>();
  };
  config.vocab = size("vocab_size", 50257);
  config.positions = size("n_positions", 1024);
  config.layers = size("n_layer", 12);
  config.heads = size("n_head", 12);
  config.width = size("n_embd", 768);
  config.feed_forward = size("n_inner", 0);
  const Json eps = json.value("layer_norm_epsilon", Json(1e-5));
  require(eps.is_number() && eps >= 0,
          "{}: layer_norm_epsilon must be a number, at least 0, got {}", path.string(), eps.dump());
  config.norm_eps = eps.get<double>();

  // Checked before anything is built on the configuration's word.
  const sg::SafetensorsFile file(folder / "model.safetensors");
  const std::string prefix = file.contains("wte.weight") ? "" : "transformer.";
  const auto expect = [&](const std::string& name, const sg::Shape& shape) {
    require(file.shape(prefix + name) == shape, "{}: {} is {}, but config.json needs {}",
            folder.string(), name, to_string(file.shape(prefix + name)), to_string(shape));
  };
  expect("wte.weight", {config.vocab, config.width});
  expect("wpe.weight", {config.positions, config.width});
  expect(fmt::format("h.{}.mlp.c_fc.weight", config.layers - 1), {config.width, config.hidden()});
  return config;
}

void load_weights(const fs::path& folder, const Gpt& model) {
  const fs::path path = folder / "model.safetensors";
  const sg::SafetensorsFile file(path);
  const std::string prefix = file.contains("wte.weight") ? "" : "transformer.";
  std::set<std::string> used{"lm_head.weight"};  // tied to the embedding
  for (const Weight& weight : weights_of(model)) {
    const std::string name = *used.insert(prefix + weight.name).first;
    sg::Shape expected = weight.parameter.full_shape();
    if (weight.transposed) std::swap(expected[0], expected[1]);
    require(file.shape(name) == expected, "{}: {} is {}, but config.json needs {}", path.string(),
            name, to_string(file.shape(name)), to_string(expected));
    const sg::Tensor values = file.read(name);
    require(is_floating_point(values.dtype()), "{}: {} is {}, not floating-point", path.string(),
            name, to_string(values.dtype()));
    sg::nn::init::copy_(weight.parameter, weight.flip(values));
  }
  for (const std::string& name : file.keys()) {
    const bool old_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    require(used.contains(name) || old_mask,
            "{}: {} has no place in the model that config.json describes", path.string(), name);
  }
}

void save(const fs::path& folder, const Gpt& model, const sg::dist::ProcessGroup& world) {
  sg::StateDict tensors;
  for (const Weight& weight : weights_of(model)) {
    const sg::Tensor whole = weight.parameter.full_tensor();
    if (world.rank() == 0) tensors["transformer." + weight.name] = weight.flip(whole.to(sg::cpu));
  }
  if (world.rank() != 0) return;
  prepare_folder(folder);
  sg::save_safetensors(folder / "model.safetensors", tensors, {{"format", "pt"}});

  const GptConfig& config = model.config;
  const Json end_of_text = config.vocab == 50257 ? Json(50256) : Json();
  const Json json{{"model_type", "gpt2"},
                  {"architectures", {"GPT2LMHeadModel"}},
                  {"activation_function", "gelu_new"},
                  {"vocab_size", config.vocab},
                  {"n_positions", config.positions},
                  {"n_layer", config.layers},
                  {"n_head", config.heads},
                  {"n_embd", config.width},
                  {"n_inner", config.hidden()},
                  {"layer_norm_epsilon", config.norm_eps},
                  {"attn_pdrop", config.dropout},
                  {"embd_pdrop", config.dropout},
                  {"resid_pdrop", config.dropout},
                  {"tie_word_embeddings", true},
                  {"bos_token_id", end_of_text},
                  {"eos_token_id", end_of_text}};
  replace_file(folder / "config.json", json.dump(2) + '\n');
}

}  // namespace samples::hugging_face
