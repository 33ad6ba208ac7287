#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace samples {

class EncoderStage;

/// Encodes one text after another, for one thread. A text may come in parts that are cut anywhere,
/// and gets the same ids. Memory grows with the longest word, and not with the text.
class TextEncoder {
 public:
  explicit TextEncoder(Tokenizer tokenizer);
  TextEncoder(const TextEncoder&) = delete;
  TextEncoder& operator=(const TextEncoder&) = delete;
  ~TextEncoder();

  /// Returns the ids that are certain so far, and all the rest if the text `ends` with this part.
  /// `source` names the text in errors, after which the encoder is of no more use.
  std::vector<std::int32_t> encode(std::string_view part, const std::string& source,
                                   bool ends = true);

 private:
  Tokenizer tokenizer_;
  std::string source_;
  std::vector<std::int32_t> ids_;
  std::vector<std::unique_ptr<EncoderStage>> stages_;  // the text enters the last
};

}  // namespace samples
