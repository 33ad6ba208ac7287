#pragma once

#include <filesystem>
#include <string>

namespace samples {

std::string read_file(const std::filesystem::path& path);
/// The old contents stay until the new are whole.
void replace_file(const std::filesystem::path& path, const std::string& contents);

}  // namespace samples
