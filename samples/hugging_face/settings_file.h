#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace samples::hugging_face {

using Json = nlohmann::json;

/// A JSON object of settings, whose errors name the file and the setting. Null counts as absent.
class SettingsFile {
 public:
  explicit SettingsFile(const std::filesystem::path& path);
  SettingsFile(std::string name, Json json) : name_(std::move(name)), json_(std::move(json)) {}

  const std::string& name() const { return name_; }
  const Json& json() const { return json_; }
  Json get(const char* key) const { return json_.value(key, Json()); }
  /// An object within this one, which is empty if it is absent.
  SettingsFile part(const char* key) const;

  // Without a value for `absent`, the setting is required.
  std::int64_t size(const char* key, std::optional<std::int64_t> absent = {}) const;
  double number(const char* key, std::optional<double> absent = {}) const;
  bool flag(const char* key, bool absent = false) const;
  /// One whole number or a list of them.
  std::vector<std::int64_t> ids(const char* key) const;

  /// Refuses any other value, since it would mean something that we do not implement.
  void expect_one_of(const char* key, const std::vector<Json>& supported) const;
  /// The same for each item of a list.
  void expect_only(const char* key, const std::vector<Json>& supported) const;

 private:
  void expect_among(const char* key, const Json& value, const std::vector<Json>& supported) const;

  std::string name_;
  Json json_;
};

}  // namespace samples::hugging_face
