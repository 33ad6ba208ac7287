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
  // The map is the older file, and has the last word only beside a config of its own age.
  if (config.contains("added_tokens_decoder")) std::swap(config, names);
  config.update(names);
  return config;
}

std::string token_text(const nlohmann::json& token) {
  const nlohmann::json text = token.is_object() ? token.value("content", nlohmann::json()) : token;
  return text.is_string() ? text.get<std::string>() : "";
}

}  // namespace samples
