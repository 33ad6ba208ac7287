#include "text/corpus.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/files.h"

namespace samples {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> files_below(const fs::path& folder) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder); entry != fs::recursive_directory_iterator();
       ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

sg::Tensor read_tokens(const std::vector<std::string>& paths) {
  std::string text;
  for (const std::string& path : paths) {
    const std::size_t before = text.size();
    std::error_code ignored;  // reading it will say what is wrong
    for (const fs::path& file :
         fs::is_directory(path, ignored) ? files_below(path) : std::vector<fs::path>{path})
      text += read_file(file);
    require(text.size() > before, "{} is empty", path);
  }
  return sg::from_data(std::span(reinterpret_cast<const std::uint8_t*>(text.data()), text.size()));
}

sg::dist::Dataset windows(const sg::Tensor& tokens, std::int64_t context) {
  const std::int64_t count = std::max<std::int64_t>(tokens.numel() - 1, 0) / context;
  const auto from = [&](std::int64_t first) {
    return tokens.slice(0, first, first + count * context).view({count, context});
  };
  return {from(0), from(1)};
}

}  // namespace

Corpus::Corpus(const std::vector<std::string>& paths, double val_fraction, std::int64_t context)
    : tokens(read_tokens(paths)),
      train_tokens(
          static_cast<std::int64_t>((1 - val_fraction) * static_cast<double>(tokens.numel()))),
      train(windows(tokens.slice(0, 0, train_tokens), context)),
      validation(windows(tokens.slice(0, train_tokens), context)) {}

std::string printable(const std::vector<std::int64_t>& tokens) {
  std::string text;
  for (const std::int64_t token : tokens) {
    const bool control = (token < ' ' && token != '\n' && token != '\t') || token == 0x7F;
    text += control ? '?' : static_cast<char>(token);
  }
  // The JSON writer replaces what is not UTF-8.
  using Json = nlohmann::json;
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace))
      .get<std::string>();
}

}  // namespace samples
