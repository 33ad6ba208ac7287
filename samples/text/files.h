#pragma once

#include <filesystem>
#include <fstream>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace samples {

/// Its first `most` bytes.
std::string read_file(const std::filesystem::path& path, std::size_t most = std::string::npos);

/// Reads a file in parts, as UTF-8 without a byte-order mark and with Unix line ends, also from
/// UTF-16 that has a mark. A part may end within a letter.
class TextReader {
 public:
  explicit TextReader(const std::filesystem::path& path);

  bool done() const { return offset_ == size_; }
  std::string next();

 private:
  /// Decodes the whole letters of UTF-16, and moves past them.
  std::string decode(std::string bytes);

  std::filesystem::path path_;
  std::ifstream file_;
  std::size_t size_;
  std::size_t offset_ = 0;
  std::shared_ptr<void> utf16_;  // iconv's converter, or null
};

/// All that a `TextReader` gives.
std::string read_text(const std::filesystem::path& path);
/// A JSON object. `source` names it in errors.
nlohmann::json parse_json(std::string text, const std::string& source);
nlohmann::json read_json(const std::filesystem::path& path);

}  // namespace samples
