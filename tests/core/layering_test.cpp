#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 6> layers{"core", "kernels", "autograd",
                                                 "nn",   "optim",   "distributed"};
constexpr std::string_view own_prefix = "\"shardgrad/";

/// What follows each `#include`, with its quotes or angle brackets.
std::vector<std::string> includes_of(const fs::path& file) {
  std::ifstream stream(file);
  EXPECT_TRUE(stream) << "cannot read " << file;
  std::vector<std::string> names;
  for (std::string line; std::getline(stream, line);) {
    if (!line.starts_with("#include")) continue;
    const std::size_t first = line.find_first_of("\"<");
    names.push_back(line.substr(first, line.find_first_of("\">", first + 1) - first + 1));
  }
  return names;
}

fs::path path_in_project(const std::string& include) {
  return include.substr(own_prefix.size(), include.size() - own_prefix.size() - 1);
}

TEST(Layering, AFolderIncludesOnlyItselfAndThoseBeforeIt) {
  int checked = 0;
  for (const auto* layer = layers.begin(); layer != layers.end(); ++layer) {
    for (const auto& file :
         fs::recursive_directory_iterator(fs::path(SHARDGRAD_SOURCE_DIR) / *layer)) {
      if (!file.is_regular_file()) continue;
      for (const std::string& include : includes_of(file)) {
        if (include.starts_with('<') && !include.starts_with("<shardgrad/")) continue;
        ++checked;
        ASSERT_TRUE(include.starts_with(own_prefix)) << file << " includes " << include;
        const std::string folder = *path_in_project(include).lexically_normal().begin();
        EXPECT_TRUE(std::find(layers.begin(), layer + 1, folder) <= layer)
            << file << " includes " << include;
      }
    }
  }
  EXPECT_GT(checked, 100);
}

TEST(Layering, PublicHeadersIncludeOnlyEachOtherAndTheStandardLibrary) {
  const std::vector<std::string> public_headers = includes_of(SHARDGRAD_UMBRELLA_HEADER);
  EXPECT_GT(public_headers.size(), 20U);
  for (const std::string& header : public_headers) {
    for (const std::string& include : includes_of(SHARDGRAD_SOURCE_DIR / path_in_project(header))) {
      const bool standard = include.starts_with('<') && include.find_first_of("./") == include.npos;
      EXPECT_TRUE(standard || std::ranges::count(public_headers, include) == 1)
          << header << " includes " << include;
    }
  }
}

}  // namespace
