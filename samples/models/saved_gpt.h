#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "models/gpt.h"

namespace samples {

/// What a checkpoint of train_gpt records beside the weights, so that it can be used without its
/// run.
struct GptNotes {
  double norm_eps = GptConfig().norm_eps;
  /// "bytes", or the folder of its files. Empty for raw ids, and in checkpoints without notes.
  std::string tokenizer;

  sg::StateDict state_dict() const;
  /// A resumed run takes both from its flags.
  void load_state_dict(const sg::StateDict&) const {}
};

/// The model in a checkpoint of train_gpt.
struct SavedGpt {
  /// From the newest whole checkpoint in `folder`. Null if there is none, whole or damaged.
  static std::optional<SavedGpt> find(const std::filesystem::path& folder, bool warn);

  GptConfig config;
  std::string tokenizer;
  /// Each is read on first use.
  sg::StateDict weights;
};

}  // namespace samples
