#pragma once

#include <filesystem>

#include "models/decoder.h"
#include "text/tokenizer.h"

// A decoder as a Hugging Face model folder: config.json, and model.safetensors or several such
// files with an index. Tensors come and go one at a time, so no rank of a sharded model holds all.
namespace samples::hugging_face {

/// Whether `file` is one that loading or exporting `folder` touches. Neither has to exist.
bool is_model_file(const std::filesystem::path& folder, const std::filesystem::path& file);

/// Checks the largest sizes, before anything is built on the configuration's word.
void check_main_shapes(const std::filesystem::path& folder, const DecoderConfig& config);
/// Leaves adapters alone.
void load_weights(const std::filesystem::path& folder, const Decoder& model);

struct Export {
  std::filesystem::path folder;
  sg::DType dtype = sg::float32;
  /// The folder whose tokenizer and generation settings go along, if there is one.
  std::filesystem::path tokenizer_from;
  std::optional<std::int32_t> end_of_text;

  /// Before training: refuses a folder whose files would contradict this, or that has no room.
  void prepare(const DecoderConfig& config, bool on_bytes) const;
  /// Every rank must call it. Adapters are merged into their weights.
  void write(const Decoder& model, const sg::dist::ProcessGroup& world) const;
};

}  // namespace samples::hugging_face
