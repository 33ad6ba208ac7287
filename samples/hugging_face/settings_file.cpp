#include "hugging_face/settings_file.h"

#include "text/files.h"
#include "training/require.h"

namespace samples::hugging_face {

SettingsFile::SettingsFile(const std::filesystem::path& path)
    : SettingsFile(path.string(), read_json(path)) {}

SettingsFile SettingsFile::part(const char* key) const {
  const Json value = get(key);
  require(value.is_null() || value.is_object(), "{}: {} must be an object, got {}", name_, key,
          value.dump());
  return {fmt::format("{}: {}", name_, key), value.is_null() ? Json::object() : value};
}

std::int64_t SettingsFile::size(const char* key, std::optional<std::int64_t> absent) const {
  const Json value = get(key);
  if (value.is_null() && absent) return *absent;
  require(value.is_number_integer() && value > 0 && value < 1 << 24,
          "{}: {} must be a positive whole number below 2^24, got {}", name_, key, value.dump());
  return value.get<std::int64_t>();
}

double SettingsFile::number(const char* key, std::optional<double> absent) const {
  // `parse_json` turns Python's NaN and Infinity into null. So here null is an error, and does not
  // count as absent.
  if (!json_.contains(key) && absent) return *absent;
  const Json value = get(key);
  require(value.is_number() && value >= 0, "{}: {} must be a number, at least 0, got {}", name_,
          key, value.dump());
  return value.get<double>();
}

bool SettingsFile::flag(const char* key, bool absent) const {
  const Json value = get(key);
  require(value.is_null() || value.is_boolean(), "{}: {} must be true or false, got {}", name_, key,
          value.dump());
  return value.is_null() ? absent : value.get<bool>();
}

std::vector<std::int64_t> SettingsFile::ids(const char* key) const {
  std::vector<std::int64_t> found;
  for (const Json& id : get(key)) {  // a value that is no list is visited once
    require(id.is_number_integer(), "{}: {} must be an id or a list of ids, got {}", name_, key,
            get(key).dump());
    found.push_back(id.get<std::int64_t>());
  }
  return found;
}

void SettingsFile::expect_among(const char* key, const Json& value,
                                const std::vector<Json>& supported) const {
  if (value.is_null() || std::ranges::count(supported, value) > 0) return;
  std::string list;
  for (const Json& one : supported) list += (list.empty() ? "" : " or ") + one.dump();
  require(false, "{}: {} is {}, but only {} is supported", name_, key, value.dump(), list);
}

void SettingsFile::expect_one_of(const char* key, const std::vector<Json>& supported) const {
  expect_among(key, get(key), supported);
}

void SettingsFile::expect_only(const char* key, const std::vector<Json>& supported) const {
  for (const Json& item : get(key)) expect_among(key, item, supported);
}

}  // namespace samples::hugging_face
