#pragma once

#include <filesystem>
#include <fstream>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace samples {

/// The file's bytes, or only the first `most` of them.
std::string read_file(const std::filesystem::path& path, std::size_t most = std::string::npos);

/// Reads a text file in parts, and returns them as UTF-8 with Unix line ends and no byte-order
/// mark. The file may be UTF-8, or UTF-16 with a byte-order mark. A part may end within a letter.
class TextReader {
 public:
  explicit TextReader(const std::filesystem::path& path);

  bool done() const { return offset_ == size_; }
  std::string next();

 private:
  /// Converts the complete letters in `bytes` from UTF-16 to UTF-8, and moves `offset_` past them.
  std::string decode(std::string bytes);

  std::filesystem::path path_;
  std::ifstream file_;
  std::size_t size_;
  std::size_t offset_ = 0;
  std::shared_ptr<void> utf16_;  // iconv's converter, or null
};

/// The whole file, as a `TextReader` converts it.
std::string read_text(const std::filesystem::path& path);
/// Parses text that must be a JSON object. `source` names the text in errors.
nlohmann::json parse_json(std::string text, const std::string& source);
nlohmann::json read_json(const std::filesystem::path& path);

}  // namespace samples
