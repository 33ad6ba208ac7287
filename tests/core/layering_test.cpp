#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace {

namespace fs = std::filesystem;

constexpr std::array layers{"core/",
                            "kernels/",
                            "autograd/",
                            "nn/",
                            "optim/",
                            "distributed/transport/",
                            "distributed/groups/",
                            "distributed/launching/",
                            "distributed/data/",
                            "distributed/strategies/",
                            "distributed/state/",
                            "distributed/training/"};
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

/// Past the end for a file outside every layer.
std::size_t layer_of(const fs::path& file) {
  const std::string path = file.lexically_normal();
  return std::ranges::find_if(layers, [&](const char* layer) { return path.starts_with(layer); }) -
         layers.begin();
}

TEST(Layering, AFolderIncludesOnlyItselfAndThoseBeforeIt) {
  const fs::path root = SHARDGRAD_SOURCE_DIR;
  int checked = 0;
  for (const char* folder : {"core", "kernels", "autograd", "nn", "optim", "distributed"}) {
    for (const auto& file : fs::recursive_directory_iterator(root / folder)) {
      if (!file.is_regular_file()) continue;
      const std::size_t layer = layer_of(file.path().lexically_relative(root));
      EXPECT_LT(layer, layers.size()) << file << " is in no layer";
      for (const std::string& include : includes_of(file)) {
        if (include.starts_with('<') && !include.starts_with("<shardgrad/")) continue;
        ++checked;
        ASSERT_TRUE(include.starts_with(own_prefix)) << file << " includes " << include;
        EXPECT_LE(layer_of(path_in_project(include)), layer) << file << " includes " << include;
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
