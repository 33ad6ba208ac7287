#pragma once

#include <string>
#include <string_view>

namespace samples {

/// The length of the longest start of `text` that is valid UTF-8.
std::size_t valid_utf8_length(std::string_view text);

// The functions below need valid UTF-8.

/// The start of the letter that has the byte `at`, which may also be the end of the text.
std::size_t letter_start(std::string_view text, std::size_t at);

/// Unicode's White_Space.
bool is_space(char32_t letter);
/// What Python's strip() removes.
bool is_python_space(char32_t letter);
std::string_view trim_start(std::string_view text, bool (*goes)(char32_t) = is_space);
std::string_view trim_end(std::string_view text, bool (*goes)(char32_t) = is_space);

/// Normalization Form C by the rules of Unicode 9, which Hugging Face's tokenizers library uses.
std::string to_nfc(std::string_view text);
/// The last place where `text` can be cut without changing its NFC, whatever follows.
std::size_t last_nfc_boundary(std::string_view text);

}  // namespace samples
