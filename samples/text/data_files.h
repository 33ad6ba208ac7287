#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace samples {

/// What a path after --data stands for: itself, or the files below a folder, sorted by path and
/// without hidden ones.
std::vector<std::filesystem::path> data_files(const std::filesystem::path& path);

/// Calls `visit` with each part of a text file, at least once, and throws if the file is binary. A
/// zero byte marks a file as binary only if it was found `in_folder`, and not named by the user.
void for_each_text_part(const std::filesystem::path& file, bool in_folder,
                        const std::function<void(std::string_view part, bool last)>& visit);

}  // namespace samples
