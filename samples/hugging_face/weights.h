#pragma once

#include <filesystem>

#include "models/decoder.h"
#include "text/tokenizer.h"

// A decoder as a Hugging Face model folder: config.json, and model.safetensors or several such
// files with an index. Tensors are read and written one at a time, so no rank of a sharded model
// ever holds all of them.
namespace samples::hugging_face {

/// Whether `file` is one that loading or exporting `folder` touches. Neither has to exist.
bool is_model_file(const std::filesystem::path& folder, const std::filesystem::path& file);

/// Checks the main sizes of `config` against the folder's tensors, so that a wrong config.json is
/// refused before a model of its size is built.
void check_main_shapes(const std::filesystem::path& folder, const DecoderConfig& config);
/// Loads all parameters but those of LoRA adapters.
void load_weights(const std::filesystem::path& folder, const Decoder& model);

struct Export {
  std::filesystem::path folder;
  sg::DType dtype = sg::float32;
  /// The folder whose tokenizer files and generation settings are copied too; empty for none.
  std::filesystem::path tokenizer_from;
  std::optional<std::int32_t> end_of_text;

  /// Call it before training. It throws if the folder has too little room, or holds files that
  /// would conflict with the exported model. `on_bytes` says that the model has no tokenizer.
  void prepare(const DecoderConfig& config, bool on_bytes) const;
  /// Every rank must call it. Adapters are merged into their weights.
  void write(const Decoder& model, const sg::dist::ProcessGroup& world) const;
};

}  // namespace samples::hugging_face
