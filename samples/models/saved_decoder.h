#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "models/decoder.h"

namespace samples {

/// What a checkpoint of train_gpt records beside the weights, so that the model can be used without
/// the flags that it was trained with.
struct DecoderNotes {
  DecoderConfig config;
  std::optional<sg::nn::LoraOptions> lora;
  /// "bytes", or the folder of the tokenizer's files. Empty if the model was trained on files of
  /// ids without a tokenizer, and in checkpoints without notes.
  std::string tokenizer;
  /// The `fingerprint_of_base` of the frozen model that the adapters were trained on.
  std::optional<double> base;

  sg::StateDict state_dict() const;
  /// Loads nothing, because a resumed run takes these settings from its flags. It throws if the
  /// flags would change what the saved weights mean although all shapes fit: other rotary
  /// positions, another frozen model or another LoRA alpha.
  void load_state_dict(const sg::StateDict& state) const;
};

/// Identifies the frozen model under the adapters, by the sum of one weight's absolute values. It
/// is empty if the model has no adapters. Every rank must call it.
std::optional<double> fingerprint_of_base(const Decoder& model);

/// The model in a checkpoint of train_gpt.
struct SavedDecoder : DecoderNotes {
  /// Reads the newest undamaged checkpoint in `folder`. Returns nothing if the folder has no
  /// checkpoints, and throws if it has only damaged ones.
  static std::optional<SavedDecoder> find(const std::filesystem::path& folder, bool warn);

  /// Each tensor is read from the disk on first use.
  sg::StateDict weights;
};

}  // namespace samples
