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
  /// From `fingerprint_of_base`.
  std::optional<double> base;

  sg::StateDict state_dict() const;
  /// A resumed run takes all of it from its flags. This refuses those that would give the saved
  /// weights another meaning, although no shape shows it.
  void load_state_dict(const sg::StateDict& state) const;
};

/// A number that tells apart the frozen models under adapters; none without adapters. Every rank
/// must call it.
std::optional<double> fingerprint_of_base(const Decoder& model);

/// The model in a checkpoint of train_gpt.
struct SavedDecoder : DecoderNotes {
  /// From the newest whole checkpoint in `folder`. Null if there is none, whole or damaged.
  static std::optional<SavedDecoder> find(const std::filesystem::path& folder, bool warn);

  /// Each is read on first use.
  sg::StateDict weights;
};

}  // namespace samples
