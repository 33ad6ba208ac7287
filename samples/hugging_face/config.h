#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "models/decoder.h"

// Reading and writing a model's config.json.
namespace samples::hugging_face {

class SettingsFile;

/// Returns `config` with the family and sizes from `file`. It does not check that we implement the
/// file's other settings.
DecoderConfig read_sizes(const SettingsFile& file, DecoderConfig config = {});
/// Like `read_sizes`, but it reads all settings. One that we do not implement throws an error that
/// names it.
DecoderConfig parse_config(const SettingsFile& file, DecoderConfig config = {});
/// `parse_config` of a folder's config.json. It also checks the sizes against the folder's weights.
DecoderConfig read_config(const std::filesystem::path& folder, DecoderConfig config = {});

/// The text of config.json for this model. `end_of_text` becomes its first and last token's id,
/// except for a Llama or Qwen that was read from a config.json, which keeps that file's settings.
std::string config_text(const DecoderConfig& config, sg::DType dtype = sg::float32,
                        std::optional<std::int32_t> end_of_text = {});

/// The ids at which transformers stops generating with this model: those of the folder's
/// generation_config.json if it names any, or else those of config.json.
std::vector<std::int64_t> end_ids(const std::filesystem::path& folder, const DecoderConfig& config);

}  // namespace samples::hugging_face
