#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hugging_face/weights.h"
#include "text/gpt_flags.h"
#include "text/tokenizer.h"

namespace samples {

/// The model, tokenizer and adapters that follow from train_gpt's flags and the folders they name.
struct GptSetup {
  /// Refuses flags that do not go together.
  explicit GptSetup(GptFlags given);

  bool on_bytes() const { return tokenizer.is_bytes() && !reads_ids; }
  /// The value for `DecoderNotes::tokenizer`.
  std::string tokenizer_source() const;
  hugging_face::Export model_export() const;
  /// Call it on one rank. It checks the output paths, and warns of likely mistakes in the flags.
  void prepare_run() const;

  GptFlags flags;
  DecoderConfig model;
  std::int64_t context = 0;
  std::optional<sg::nn::LoraOptions> lora;
  /// Whether the data is already ids.
  bool reads_ids = false;
  Tokenizer tokenizer;

 private:
  void choose_model();
  void choose_tokenizer();
  void choose_adapters();
  void check_outputs() const;

  std::vector<std::string> warnings_;
};

}  // namespace samples
