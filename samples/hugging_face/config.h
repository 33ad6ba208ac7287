#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "models/decoder.h"

// config.json, in and out.
namespace samples::hugging_face {

class SettingsFile;

/// `config` with the file's family and sizes. It does not ask whether we can run that model.
DecoderConfig read_sizes(const SettingsFile& file, DecoderConfig config = {});
/// The same with all its settings. One that we do not implement is refused by name.
DecoderConfig parse_config(const SettingsFile& file, DecoderConfig config = {});
/// The same for a folder, whose weights must fit it.
DecoderConfig read_config(const std::filesystem::path& folder, DecoderConfig config = {});

/// The text of config.json. `end_of_text` is for a model that did not come with its own.
std::string config_text(const DecoderConfig& config, sg::DType dtype = sg::float32,
                        std::optional<std::int32_t> end_of_text = {});

/// The ids at which transformers stops generating with this model. `folder` may lack the files.
std::vector<std::int64_t> end_ids(const std::filesystem::path& folder, const DecoderConfig& config);

}  // namespace samples::hugging_face
