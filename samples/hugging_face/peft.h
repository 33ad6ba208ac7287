#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "models/decoder.h"

// LoRA adapters as peft's folder: adapter_config.json and adapter_model.safetensors.
namespace samples::hugging_face {

class SettingsFile;

/// Our paths of the projections that transformers calls by these `names`, such as "q_proj". An
/// empty list stands for all projections. It throws if a name matches none.
std::vector<std::string> lora_targets(const DecoderConfig& config,
                                      const std::vector<std::string>& names);

/// Reads an adapter_config.json. A setting that we do not implement throws an error that names it.
sg::nn::LoraOptions parse_adapter_config(const SettingsFile& file, const DecoderConfig& config);
sg::nn::LoraOptions read_adapter_config(const std::filesystem::path& folder,
                                        const DecoderConfig& config);
/// The text of adapter_config.json. `base` is the folder of the model that was adapted.
std::string adapter_config_text(const sg::nn::LoraOptions& lora, const DecoderConfig& config,
                                const std::string& base = {});

void load_adapter(const std::filesystem::path& folder, const Decoder& model);
/// Every rank must call it.
void save_adapter(const std::filesystem::path& folder, const Decoder& model,
                  const std::string& config_text, const sg::dist::ProcessGroup& world);

}  // namespace samples::hugging_face
