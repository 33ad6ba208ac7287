#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

namespace samples {

/// A folder's tokenizer_config.json, with what transformers takes from special_tokens_map.json.
/// Either may be missing.
nlohmann::json read_tokenizer_config(const std::filesystem::path& folder);
/// The text of a setting such as eos_token, which is a string or an object. Empty if it is null.
std::string token_text(const nlohmann::json& token);

}  // namespace samples
