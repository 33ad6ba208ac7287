#include "text/tokenizer_config.h"

#include <nlohmann/json.hpp>

#include "text/files.h"

namespace samples {

nlohmann::json read_tokenizer_config(const std::filesystem::path& folder) {
  const auto read = [&](const char* name) {
    return exists(folder / name) ? read_json(folder / name) : nlohmann::json::object();
  };
  nlohmann::json config = read("tokenizer_config.json");
  nlohmann::json names = read("special_tokens_map.json");
  // special_tokens_map.json is the older of the two files. It overrides only an old config, which
  // is one without added_tokens_decoder.
  if (config.contains("added_tokens_decoder")) std::swap(config, names);
  config.update(names);
  return config;
}

std::string token_text(const nlohmann::json& token) {
  const nlohmann::json text = token.is_object() ? token.value("content", nlohmann::json()) : token;
  return text.is_string() ? text.get<std::string>() : "";
}

}  // namespace samples
