#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "models/decoder.h"

namespace samples {

/// What a checkpoint of train_gpt records beside the weights, so that it can be used without its
/// run.
struct DecoderNotes {
  DecoderConfig config;
  std::optional<sg::nn::LoraOptions> lora;
  /// "bytes", or the folder of its files. Empty for raw ids, and in checkpoints without notes.
  std::string tokenizer;

  sg::StateDict state_dict() const;
  /// A resumed run takes all of it from its flags. This refuses those that would give the saved
  /// weights another meaning, although no shape shows it.
  void load_state_dict(const sg::StateDict& state) const;
};

/// The model in a checkpoint of train_gpt.
struct SavedDecoder : DecoderNotes {
  /// From the newest whole checkpoint in `folder`. Null if there is none, whole or damaged.
  static std::optional<SavedDecoder> find(const std::filesystem::path& folder, bool warn);

  /// Each is read on first use.
  sg::StateDict weights;
};

}  // namespace samples
