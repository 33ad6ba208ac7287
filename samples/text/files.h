#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace samples {

std::string read_file(const std::filesystem::path& path);
/// As UTF-8 without a byte-order mark and with Unix line ends, also from UTF-16 that has a mark.
std::string read_text(const std::filesystem::path& path);
/// A JSON object.
nlohmann::json read_json(const std::filesystem::path& path);

}  // namespace samples
