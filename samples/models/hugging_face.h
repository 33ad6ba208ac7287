#pragma once

#include <filesystem>

#include "models/gpt.h"
#include "text/tokenizer.h"

// GPT-2 as a Hugging Face model folder: config.json, and model.safetensors or several such files
// with an index.
namespace samples::hugging_face {

/// `config` with the folder's architecture.
GptConfig read_config(const std::filesystem::path& folder, GptConfig config);

/// Whether `file` is one that loading or exporting `folder` touches. Neither has to exist.
bool is_model_file(const std::filesystem::path& folder, const std::filesystem::path& file);

/// One tensor at a time, so that no rank of a sharded model holds all of it.
void load_weights(const std::filesystem::path& folder, const Gpt& model);

/// Before training: refuses a folder whose files would contradict an export, or that has no room.
void prepare_export(const std::filesystem::path& folder, const GptConfig& config, bool on_bytes);

/// Every rank must call it; rank 0 writes. A failure leaves the folder's old model as it was.
void save(const std::filesystem::path& folder, const Gpt& model, const Tokenizer& tokenizer,
          const sg::dist::ProcessGroup& world);

}  // namespace samples::hugging_face
