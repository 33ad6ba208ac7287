#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "models/decoder.h"

// LoRA adapters as peft's folder: adapter_config.json and adapter_model.safetensors.
namespace samples::hugging_face {

class SettingsFile;

/// Our paths of the projections that transformers' `names` stand for, such as "q_proj". No names
/// mean all. One that names nothing is refused.
std::vector<std::string> lora_targets(const DecoderConfig& config,
                                      const std::vector<std::string>& names);

/// A setting that we do not implement is refused by name.
sg::nn::LoraOptions parse_adapter_config(const SettingsFile& file, const DecoderConfig& config);
sg::nn::LoraOptions read_adapter_config(const std::filesystem::path& folder,
                                        const DecoderConfig& config);
/// `base` is the folder of the model that it adapts.
std::string adapter_config_text(const sg::nn::LoraOptions& lora, const DecoderConfig& config,
                                const std::string& base = {});

void load_adapter(const std::filesystem::path& folder, const Decoder& model);
/// Every rank must call it.
void save_adapter(const std::filesystem::path& folder, const Decoder& model,
                  const std::string& config_text, const sg::dist::ProcessGroup& world);

}  // namespace samples::hugging_face
