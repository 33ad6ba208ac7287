#include "models/saved_decoder.h"

#include <algorithm>

#include "hugging_face/config.h"
#include "hugging_face/peft.h"
#include "hugging_face/settings_file.h"

namespace samples {
namespace {

sg::Tensor as_letters(const std::string& text) {
  return sg::from_data(std::vector<std::uint8_t>(text.begin(), text.end()));
}

std::string text_in(const sg::StateDict& notes, const char* name) {
  if (!notes.contains(name)) return "";
  const auto letters = notes.at(name).to_vector<std::uint8_t>();
  return {letters.begin(), letters.end()};
}

/// Notes may lack a configuration, and then `config` is used. A GPT-2 checkpoint can do without
/// one, since the shapes of its weights give most of its sizes.
DecoderNotes read_notes(const sg::StateDict& notes, DecoderConfig config) {
  const auto settings = [&](const char* name) {
    return hugging_face::SettingsFile(fmt::format("the checkpoint's {}", name),
                                      hugging_face::Json::parse(text_in(notes, name)));
  };
  DecoderNotes read{.config = std::move(config), .tokenizer = text_in(notes, "tokenizer")};
  if (notes.contains("norm_eps")) read.config.norm_eps = notes.at("norm_eps").item();
  if (notes.contains("config")) read.config = hugging_face::parse_config(settings("config"));
  if (notes.contains("adapter_config"))
    read.lora = hugging_face::parse_adapter_config(settings("adapter_config"), read.config);
  return read;
}

DecoderConfig gpt2_from_shapes(const sg::StateDict& weights, const std::filesystem::path& path) {
  const auto shape_of = [&](const char* name) {
    require(weights.contains(name) && weights.at(name).dim() == 2,
            "{} is not a checkpoint of train_gpt: it has no matrix '{}'", path.string(), name);
    return weights.at(name).shape();
  };
  DecoderConfig config{.vocab = shape_of("tokens.weight")[0],
                       .positions = shape_of("positions.weight")[0],
                       .layers = 1,
                       .width = shape_of("tokens.weight")[1],
                       .feed_forward = shape_of("blocks.0.up.weight")[0]};
  while (weights.contains(fmt::format("blocks.{}.up.weight", config.layers))) ++config.layers;
  return config;
}

SavedDecoder read_saved(const sg::dist::Checkpoint& checkpoint, const std::filesystem::path& path) {
  const sg::StateDict weights = checkpoint.state("model");
  const bool has_notes = std::ranges::count(checkpoint.parts(), "notes") > 0;
  const sg::StateDict notes = has_notes ? checkpoint.state("notes") : sg::StateDict();
  DecoderConfig config;
  if (!notes.contains("config")) {
    config = gpt2_from_shapes(weights, path);
    config.heads = checkpoint.state("architecture")["heads"].item<std::int64_t>();
  }
  return {read_notes(notes, config), weights};
}

std::string describe_positions(const sg::nn::RotaryOptions& rotary) {
  std::string text = fmt::format("rope_theta {}", rotary.theta);
  if (!rotary.scaling) return text;
  const auto& [factor, low, high, context] = *rotary.scaling;
  return fmt::format("{} with llama3 scaling {}, {}, {}, {}", text, factor, low, high, context);
}

}  // namespace

std::optional<double> fingerprint_of_base(const Decoder& model) {
  const std::vector<sg::nn::Adapter> adapters = sg::nn::adapters_of(model);
  if (adapters.empty()) return std::nullopt;
  const sg::Tensor weight = adapters.back().weight.full_tensor().to(sg::cpu);
  return sg::abs(weight).to(sg::float64).sum().item();
}

sg::StateDict DecoderNotes::state_dict() const {
  sg::StateDict state{{"norm_eps", sg::tensor(config.norm_eps, {.dtype = sg::float64})},
                      {"tokenizer", as_letters(tokenizer)},
                      {"config", as_letters(hugging_face::config_text(config))}};
  if (lora) state["adapter_config"] = as_letters(hugging_face::adapter_config_text(*lora, config));
  if (base) state["base"] = sg::tensor(*base, {.dtype = sg::float64});
  return state;
}

void DecoderNotes::load_state_dict(const sg::StateDict& state) const {
  const DecoderNotes saved = read_notes(state, config);
  const std::string positions = describe_positions(saved.config.rotary);
  require(positions == describe_positions(config.rotary), "its model has {}, not {}", positions,
          describe_positions(config.rotary));
  if (base && state.contains("base")) {
    require(std::abs(state.at("base").item() - *base) <= 1e-10 * *base,
            "its adapters were trained on other weights than those of --init");
  }
  if (saved.lora && lora) {
    require(saved.lora->alpha == lora->alpha, "its adapters have --lora-alpha {}, not {}",
            saved.lora->alpha.value_or(0), lora->alpha.value_or(0));
  }
}

std::optional<SavedDecoder> SavedDecoder::find(const std::filesystem::path& folder, bool warn) {
  std::string fault;
  for (const std::filesystem::path& path : sg::dist::Checkpoint::list(folder)) {
    if (warn && !fault.empty())
      fmt::print(stderr, "warning: passing over a damaged checkpoint: {}\n", fault);
    std::optional<sg::dist::Checkpoint> checkpoint;
    try {
      checkpoint.emplace(path).verify();
    } catch (const sg::Error& error) {
      fault = error.what();
      continue;
    }
    return read_saved(*checkpoint, path);
  }
  require(fault.empty(), "{} holds no whole checkpoint: {}", folder.string(), fault);
  return std::nullopt;
}

}  // namespace samples
