#include "hugging_face/config.h"

#include "hugging_face/settings_file.h"
#include "hugging_face/weights.h"

namespace samples::hugging_face {
namespace {

/// transformers accepts two names for most sizes. The defaults are those of the 124M model.
void read_gpt2_sizes(const SettingsFile& file, DecoderConfig& config) {
  config.vocab = file.size("vocab_size", 50257);
  config.positions = file.size("max_position_embeddings", file.size("n_positions", 1024));
  config.layers = file.size("num_hidden_layers", file.size("n_layer", 12));
  config.heads = file.size("num_attention_heads", file.size("n_head", 12));
  config.width = file.size("hidden_size", file.size("n_embd", 768));
  config.feed_forward = file.size("n_inner", 0);
  config.kv_heads = 0;
  config.tied = file.flag("tie_word_embeddings", true);
}

void read_llama_sizes(const SettingsFile& file, DecoderConfig& config) {
  const std::string& family = config.family;
  config.width = file.size("hidden_size");
  config.feed_forward = file.size("intermediate_size");
  config.vocab = file.size("vocab_size");
  config.layers = file.size("num_hidden_layers");
  config.heads = file.size("num_attention_heads");
  config.kv_heads = file.size("num_key_value_heads", 0);
  config.head_dim = file.size("head_dim", family == "qwen3" ? 128 : 0);
  config.positions = file.size("max_position_embeddings", family == "llama" ? 2048 : 32768);
  config.tied = file.flag("tie_word_embeddings");
  config.out_bias = family != "qwen2" && file.flag("attention_bias");
  config.qkv_bias = family == "qwen2" || config.out_bias;
  config.mlp_bias = family == "llama" && file.flag("mlp_bias");
  config.head_norms = family == "qwen3";
}

void read_gpt2_settings(const SettingsFile& file, DecoderConfig& config) {
  file.expect_only("architectures", {"GPT2LMHeadModel", "GPT2Model"});
  file.expect_one_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  file.expect_one_of("scale_attn_weights", {true});
  file.expect_one_of("scale_attn_by_inverse_layer_idx", {false});
  file.expect_one_of("add_cross_attention", {false});
  file.expect_one_of("tie_word_embeddings", {true});
  config.norm_eps = file.number("layer_norm_epsilon", 1e-5);
}

/// Older files have rope_theta and rope_scaling, and newer ones rope_parameters.
sg::nn::RotaryOptions read_rotary(const SettingsFile& file, std::int64_t positions) {
  const SettingsFile rope =
      file.part(file.get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
  const char* type = rope.json().contains("rope_type") ? "rope_type" : "type";
  rope.expect_one_of(type, {"default", "llama3"});
  rope.expect_one_of("partial_rotary_factor", {1});
  for (const auto& [key, value] : rope.json().items())
    require(!value.is_structured(), "{}: {} is not supported", rope.name(), key);
  sg::nn::RotaryOptions rotary{
      .theta = (rope.json().contains("rope_theta") ? rope : file).number("rope_theta", 10000)};
  if (rope.get(type) != "llama3") return rotary;
  const char* context = "original_max_position_embeddings";
  rotary.scaling = {rope.number("factor"), rope.number("low_freq_factor"),
                    rope.number("high_freq_factor"),
                    file.size(context, rope.size(context, positions))};
  return rotary;
}

/// The start of transformers' class names for the family, as "Llama" in "LlamaForCausalLM".
std::string class_name(const DecoderConfig& config) {
  return static_cast<char>(std::toupper(config.family[0])) + config.family.substr(1);
}

void read_llama_settings(const SettingsFile& file, DecoderConfig& config) {
  const std::string name = class_name(config);
  file.expect_only("architectures", {name + "ForCausalLM", name + "Model", "LLaMAForCausalLM"});
  file.expect_one_of("hidden_act", {"silu", "swish"});
  file.expect_one_of("use_sliding_window", {false});
  if (config.family == "llama") file.expect_one_of("sliding_window", {nullptr});
  file.expect_only("layer_types", {"full_attention"});
  file.expect_one_of("partial_rotary_factor", {1});
  file.expect_one_of("rope_interleaved", {false});
  file.expect_one_of("is_causal", {true});
  require(config.heads % config.key_heads() == 0,
          "{}: num_key_value_heads {} does not divide num_attention_heads {}", file.name(),
          config.key_heads(), config.heads);
  config.norm_eps = file.number("rms_norm_eps", 1e-6);
  config.rotary = read_rotary(file, config.positions);
  // As in Python, a negative id counts from the end.
  for (const std::int64_t id : file.ids("pad_token_id"))
    config.padding_id = id < 0 ? id + config.vocab : id;
}

Json new_gpt2_config(const DecoderConfig& config) {
  return {{"architectures", {"GPT2LMHeadModel"}},
          {"activation_function", "gelu_new"},
          {"n_positions", config.positions},
          {"n_layer", config.layers},
          {"n_head", config.heads},
          {"n_embd", config.width},
          {"n_inner", config.hidden()},
          {"layer_norm_epsilon", config.norm_eps},
          {"attn_pdrop", config.dropout},
          {"embd_pdrop", config.dropout},
          {"resid_pdrop", config.dropout}};
}

/// It writes rope_theta and not the newer rope_parameters, so that every version of transformers
/// can read the file.
Json new_llama_config(const DecoderConfig& config) {
  return {{"architectures", {"LlamaForCausalLM"}},
          {"hidden_act", "silu"},
          {"max_position_embeddings", config.positions},
          {"num_hidden_layers", config.layers},
          {"num_attention_heads", config.heads},
          {"num_key_value_heads", config.key_heads()},
          {"hidden_size", config.width},
          {"intermediate_size", config.hidden()},
          {"rms_norm_eps", config.norm_eps},
          {"rope_theta", config.rotary.theta}};
}

}  // namespace

DecoderConfig read_sizes(const SettingsFile& file, DecoderConfig config) {
  file.expect_one_of("model_type", {"gpt2", "llama", "qwen2", "qwen3"});
  const Json family = file.get("model_type");
  config.family = family.is_null() ? "gpt2" : family.get<std::string>();
  (config.is_gpt2() ? read_gpt2_sizes : read_llama_sizes)(file, config);
  return config;
}

DecoderConfig parse_config(const SettingsFile& file, DecoderConfig config) {
  config = read_sizes(file, std::move(config));
  file.expect_one_of("quantization_config", {nullptr});
  (config.is_gpt2() ? read_gpt2_settings : read_llama_settings)(file, config);
  config.source = file.json().dump();
  return config;
}

DecoderConfig read_config(const std::filesystem::path& folder, DecoderConfig config) {
  const std::filesystem::path path = folder / "config.json";
  if (!exists(path) && is_directory(folder)) {
    require(sg::dist::Checkpoint::list(folder).empty(),
            "{} holds a run's checkpoints; --resume continues it, and --export then writes a model",
            folder.string());
    require(!exists(folder / "adapter_config.json"),
            "{} holds an adapter; give it to --adapter, and its base model to --init",
            folder.string());
  }
  config = parse_config(SettingsFile(path), std::move(config));
  check_main_shapes(folder, config);
  return config;
}

std::string config_text(const DecoderConfig& config, sg::DType dtype,
                        std::optional<std::int32_t> end_of_text) {
  Json json = config.is_gpt2() ? new_gpt2_config(config) : new_llama_config(config);
  Json end = config.is_gpt2() && config.vocab == 50257 ? Json(50256) : Json();
  if (end_of_text) end = *end_of_text;
  json.update({{"model_type", config.family},
               {"vocab_size", config.vocab},
               {"tie_word_embeddings", config.tied},
               {"bos_token_id", end},
               {"eos_token_id", end}});
  if (!config.is_gpt2() && !config.source.empty()) {
    json = Json::parse(config.source);
    json["architectures"] = {class_name(config) + "ForCausalLM"};
  }
  // transformers loads the weights in this dtype. Version 4 knows only the second name.
  json["dtype"] = json["torch_dtype"] = to_string(dtype);
  return json.dump(2) + '\n';
}

std::vector<std::int64_t> end_ids(const std::filesystem::path& folder,
                                  const DecoderConfig& config) {
  const std::filesystem::path path = folder / "generation_config.json";
  std::vector<std::int64_t> ids;
  if (!folder.empty() && exists(path)) ids = SettingsFile(path).ids("eos_token_id");
  if (ids.empty() && !config.source.empty())
    ids = SettingsFile("config.json", Json::parse(config.source)).ids("eos_token_id");
  std::erase_if(ids, [&](std::int64_t id) { return id < 0 || id >= config.vocab; });
  return ids;
}

}  // namespace samples::hugging_face
