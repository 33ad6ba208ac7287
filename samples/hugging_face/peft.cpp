#include "hugging_face/peft.h"

#include <fmt/format.h>

#include <cmath>
#include <regex>
#include <set>

#include "hugging_face/draft.h"
#include "hugging_face/names.h"
#include "hugging_face/settings_file.h"
#include "hugging_face/stored_tensors.h"

namespace samples::hugging_face {
namespace {

constexpr const char* peft_prefix = "base_model.model.";

bool is_named(const std::string& path, const std::string& name) {
  return path == name || path.ends_with('.' + name);
}

std::string last_name(const std::string& path) { return path.substr(path.rfind('.') + 1); }

/// Our paths of the projections for which `wanted(transformers' path, block)` holds.
std::vector<std::string> projections_where(
    const DecoderConfig& config,
    const std::function<bool(const std::string&, std::int64_t)>& wanted) {
  std::vector<std::string> paths;
  for (std::int64_t block = 0; block < config.layers; ++block) {
    for (const std::string& path : projections(config, block)) {
      if (wanted(their_name(config, path), block)) paths.push_back(path);
    }
  }
  return paths;
}

/// Returns a function that says whether a module's path matches the setting `key`. That setting is
/// a list of names, or a regular expression for the whole path.
std::function<bool(const std::string&)> matcher(const SettingsFile& file, const char* key) {
  const Json value = file.get(key);
  try {
    if (value == "all-linear") return [](const std::string& path) { return path != "lm_head"; };
    if (value.is_string()) {
      return [pattern = std::regex(value.get<std::string>())](const std::string& path) {
        return std::regex_match(path, pattern);
      };
    }
    const auto names = (value.is_null() ? Json::array() : value).get<std::vector<std::string>>();
    return [names](const std::string& path) {
      return std::ranges::any_of(names, [&](const auto& name) { return is_named(path, name); });
    };
  } catch (const std::exception&) {
    throw sg::Error(fmt::format("{}: {} must be a list of names or a regular expression, got {}",
                                file.name(), key, value.dump()));
  }
}

/// peft has many variants of LoRA, and keeps adding more. Each is off while its setting is empty or
/// false, so any unknown setting with another value is refused.
void refuse_variants(const SettingsFile& file) {
  file.expect_one_of("peft_type", {"LORA"});
  file.expect_one_of("task_type", {"CAUSAL_LM"});
  file.expect_one_of("bias", {"none"});
  // Other initialisations, such as "pissa", also change the base model's weights.
  file.expect_one_of("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
  static const std::set<std::string> understood{"auto_mapping",
                                                "base_model_name_or_path",
                                                "bias",
                                                "ensure_weight_tying",
                                                "eva_config",
                                                "exclude_modules",
                                                "fan_in_fan_out",
                                                "inference_mode",
                                                "init_lora_weights",
                                                "layers_pattern",
                                                "layers_to_transform",
                                                "lora_alpha",
                                                "lora_dropout",
                                                "megatron_core",
                                                "peft_type",
                                                "peft_version",
                                                "qalora_group_size",
                                                "r",
                                                "revision",
                                                "target_modules",
                                                "task_type",
                                                "use_rslora"};
  for (const auto& [key, value] : file.json().items()) {
    require(understood.contains(key) || value.empty() || value == false,
            "{}: {} is {}, which is not supported", file.name(), key, value.dump());
  }
}

/// Calls `visit(peft's name, tensor)` for both matrices of each adapter.
void for_each_adapter_tensor(const Decoder& model, const auto& visit) {
  for (const sg::nn::Adapter& adapter : sg::nn::adapters_of(model)) {
    const std::string name = peft_prefix + their_name(model.config, adapter.path);
    visit(name + ".lora_A.weight", adapter.a);
    visit(name + ".lora_B.weight", adapter.b);
  }
}

}  // namespace

std::vector<std::string> lora_targets(const DecoderConfig& config,
                                      const std::vector<std::string>& names) {
  const bool all = names.empty() || names == std::vector<std::string>{"all-linear"};
  std::set<std::string> unused(names.begin(), names.end());
  std::set<std::string> known;
  std::vector<std::string> paths = projections_where(config, [&](const auto& path, auto) {
    known.insert(last_name(path));
    const auto names_it = [&](const std::string& name) { return is_named(path, name); };
    std::erase_if(unused, names_it);
    return all || std::ranges::any_of(names, names_it);
  });
  require(all || unused.empty(), "no projection of a block is named {}; this model has {}",
          fmt::to_string(fmt::join(unused, " or ")), fmt::to_string(fmt::join(known, " ")));
  return paths;
}

sg::nn::LoraOptions parse_adapter_config(const SettingsFile& file, const DecoderConfig& config) {
  refuse_variants(file);
  const Json names = file.get("target_modules");
  const auto is_target = matcher(file, "target_modules");
  const auto is_excluded = matcher(file, "exclude_modules");
  const std::vector<std::int64_t> blocks = file.ids("layers_to_transform");
  require(!is_target("lm_head") || is_excluded("lm_head"),
          "{}: target_modules has lm_head, but only the projections of blocks are supported",
          file.name());
  sg::nn::LoraOptions lora{
      .rank = file.size("r", 8),
      .alpha = file.number("lora_alpha", 8),
      .dropout = file.number("lora_dropout", 0),
      .targets = projections_where(config, [&](const std::string& path, std::int64_t block) {
        const bool is_spelt_out = std::count(names.begin(), names.end(), path) > 0;
        return is_target(path) && !is_excluded(path) &&
               (blocks.empty() || is_spelt_out || std::ranges::count(blocks, block) > 0);
      })};
  require(!lora.targets.empty(), "{}: target_modules {} names no projection of this {} model",
          file.name(), names.dump(), config.family);
  // rsLoRA scales the update by alpha / sqrt(rank), and our LoRA by alpha / rank.
  if (file.flag("use_rslora")) *lora.alpha *= std::sqrt(lora.rank);
  return lora;
}

sg::nn::LoraOptions read_adapter_config(const std::filesystem::path& folder,
                                        const DecoderConfig& config) {
  return parse_adapter_config(SettingsFile(folder / "adapter_config.json"), config);
}

std::string adapter_config_text(const sg::nn::LoraOptions& lora, const DecoderConfig& config,
                                const std::string& base) {
  std::set<std::string> paths;
  std::set<std::string> names;
  for (const std::string& target : lora.targets) {
    paths.insert(their_name(config, target));
    names.insert(last_name(their_name(config, target)));
  }
  const bool names_suffice = lora_targets(config, {names.begin(), names.end()}) == lora.targets;
  const double alpha = lora.alpha.value_or(2 * lora.rank);
  const Json json{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base.empty() ? Json() : Json(base)},
      {"r", lora.rank},
      {"lora_alpha", alpha == std::round(alpha) ? Json(std::llround(alpha)) : Json(alpha)},
      {"lora_dropout", lora.dropout},
      {"target_modules", names_suffice ? names : paths},
      {"fan_in_fan_out", config.is_gpt2()},
      {"bias", "none"},
      {"inference_mode", true}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

void load_adapter(const std::filesystem::path& folder, const Decoder& model) {
  StoredTensors stored(folder, "adapter_model", peft_prefix, "adapter_config.json");
  try {
    for_each_adapter_tensor(model, [&](const std::string& name, const sg::Tensor& tensor) {
      stored.load(name, tensor);
    });
    stored.expect_all_taken();
  } catch (const sg::Error& error) {
    throw sg::Error(fmt::format("the adapter does not fit this model: {}", error.what()));
  }
}

void save_adapter(const std::filesystem::path& folder, const Decoder& model,
                  const std::string& config_text, const sg::dist::ProcessGroup& world) {
  Draft draft{.tensor_file = "adapter_model.safetensors"};
  for_each_adapter_tensor(model, [&](const std::string& name, const sg::Tensor& tensor) {
    draft.tensors[name] = {tensor.full_shape(), [tensor] { return tensor.full_tensor(); }};
  });
  draft.write_others = [&](const std::filesystem::path& staging) {
    sg::write_file_atomically(staging / "adapter_config.json", config_text);
  };
  publish(folder, draft, world);
}

}  // namespace samples::hugging_face
