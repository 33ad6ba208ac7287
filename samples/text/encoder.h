#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace samples {

class EncoderStage;

/// Encodes one text after another, for one thread. A text may come in parts, and gets the same ids
/// wherever it is cut. Memory grows with the longest word, and not with the text.
class TextEncoder {
 public:
  explicit TextEncoder(Tokenizer tokenizer);
  TextEncoder(const TextEncoder&) = delete;
  TextEncoder& operator=(const TextEncoder&) = delete;
  ~TextEncoder();

  /// Returns the new ids that no later part can change, or all remaining ids if the text `ends`
  /// with this part. `source` names the text in errors. After an error the encoder cannot be used.
  std::vector<std::int32_t> encode(std::string_view part, const std::string& source,
                                   bool ends = true);

 private:
  Tokenizer tokenizer_;
  std::string source_;
  std::vector<std::int32_t> ids_;
  // Text flows from the last stage to the first.
  std::vector<std::unique_ptr<EncoderStage>> stages_;
};

}  // namespace samples
