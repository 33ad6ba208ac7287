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
  /// The object under `key`, or an empty one if there is none.
  SettingsFile part(const char* key) const;

  // `absent` is the result if the file lacks the setting. Where none is given, `size` and `number`
  // throw instead.
  std::int64_t size(const char* key, std::optional<std::int64_t> absent = {}) const;
  double number(const char* key, std::optional<double> absent = {}) const;
  bool flag(const char* key, bool absent = false) const;
  /// One whole number or a list of them.
  std::vector<std::int64_t> ids(const char* key) const;

  /// Throws if the setting is present and has none of the `supported` values.
  void expect_one_of(const char* key, const std::vector<Json>& supported) const;
  /// Like `expect_one_of`, for each item of a setting that is a list.
  void expect_only(const char* key, const std::vector<Json>& supported) const;

 private:
  void expect_among(const char* key, const Json& value, const std::vector<Json>& supported) const;

  std::string name_;
  Json json_;
};

}  // namespace samples::hugging_face
