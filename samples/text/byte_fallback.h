#pragma once

#include <filesystem>

#include "models/decoder.h"

namespace samples {

/// For a model whose `folder` has no tokenizer, when the user has not asked for bytes. Returns a
/// warning that text will be read as bytes. Throws for a Llama or Qwen whose vocabulary is clearly
/// not one of bytes.
inline std::string fall_back_to_bytes(const std::filesystem::path& folder,
                                      const DecoderConfig& config) {
  constexpr std::int64_t too_many_for_bytes = 1000;
  require(config.is_gpt2() || config.vocab < too_many_for_bytes,
          "{} has no tokenizer.json{}, and its {} ids are not bytes; add that file, or give "
          "--tokenizer bytes",
          folder.string(),
          exists(folder / "tokenizer.model") ? " (SentencePiece's tokenizer.model is not supported)"
                                             : "",
          config.vocab);
  return fmt::format("{} comes with no tokenizer, so text is read as bytes", folder.string());
}

}  // namespace samples
