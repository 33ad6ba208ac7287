#include "text/files.h"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "training/require.h"

namespace samples {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path) {
  std::error_code error;
  const bool regular = fs::is_regular_file(path, error);
  require(regular, "cannot read {}: {}", path.string(),
          error ? error.message() : "not a regular file");
  std::ifstream file(path, std::ios::binary);
  std::string contents(fs::file_size(path), '\0');
  file.read(contents.data(), std::ssize(contents));
  require(file.good(), "cannot read {}: {}", path.string(), std::strerror(errno));
  return contents;
}

void append_utf8(std::string& text, char32_t letter) {
  const int followers = letter < 0x80 ? 0 : letter < 0x800 ? 1 : letter < 0x10000 ? 2 : 3;
  text +=
      static_cast<char>((followers == 0 ? 0 : 0xFF80U >> followers) | letter >> (6 * followers));
  for (int i = followers - 1; i >= 0; --i)
    text += static_cast<char>(0x80U | (letter >> (6 * i) & 0x3FU));
}

static std::string from_utf16(std::string_view bytes, bool big_endian, const fs::path& path) {
  const auto unit = [&](std::size_t at) -> char32_t {
    require(at + 1 < bytes.size(), "{} is UTF-16, and ends in the middle of a letter",
            path.string());
    const auto byte = [&](bool second) {
      return static_cast<unsigned char>(bytes[at + (second ? 1 : 0)]);
    };
    return byte(!big_endian) << 8U | byte(big_endian);
  };
  std::string text;
  for (std::size_t at = 2; at < bytes.size(); at += 2) {
    char32_t letter = unit(at);
    if (letter >= 0xD800 && letter < 0xE000) {
      at += 2;
      require(letter < 0xDC00 && unit(at) >= 0xDC00 && unit(at) < 0xE000,
              "{} is not valid UTF-16 at byte {}", path.string(), at - 2);
      letter = 0x10000 + ((letter - 0xD800) << 10U) + (unit(at) - 0xDC00);
    }
    append_utf8(text, letter);
  }
  return text;
}

std::string read_text(const fs::path& path) {
  using namespace std::string_view_literals;
  std::string text = read_file(path);
  require(!text.starts_with("\xFF\xFE\0\0"sv) && !text.starts_with("\0\0\xFE\xFF"sv),
          "{} is UTF-32; save it as UTF-8", path.string());
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    text = from_utf16(text, text[0] == '\xFE', path);
  std::size_t kept = 0;
  for (std::size_t at = text.starts_with("\xEF\xBB\xBF") ? 3 : 0; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at];
  }
  text.resize(kept);
  return text;
}

/// Python writes NaN and Infinity into JSON, which has neither. They become null.
static std::string without_non_finite(std::string_view text) {
  std::string plain;
  bool quoted = false;
  while (!text.empty()) {
    std::size_t length = quoted && text[0] == '\\' ? 2 : 1;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!quoted && text.starts_with(word)) length = word.size();
    }
    if (text[0] == '"') quoted = !quoted;
    plain += length > 2 ? "null" : text.substr(0, length);
    text.remove_prefix(std::min(length, text.size()));
  }
  return plain;
}

nlohmann::json read_json(const fs::path& path) {
  nlohmann::json json;
  try {
    json = nlohmann::json::parse(without_non_finite(read_text(path)));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();
    require(false, "{} is not valid JSON:{:.200}", path.string(),
            reason.substr(reason.find(']') + 1));
  }
  require(json.is_object(), "{} is not a JSON object", path.string());
  // Copying and printing a value recurse.
  std::vector<const nlohmann::json*> level{&json};
  for (int depth = 0; !level.empty(); ++depth) {
    require(depth < 64, "{} is nested too deeply", path.string());
    for (const nlohmann::json* value : std::exchange(level, {})) {
      for (const nlohmann::json& inner : *value) {
        if (inner.is_structured()) level.push_back(&inner);
      }
    }
  }
  return json;
}

void replace_file(const fs::path& path, const std::string& contents) {
  require(!exists(path) || is_regular_file(path), "cannot write {}: not a regular file",
          path.string());
  const fs::path draft = path.string() + ".partial";
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  require(file.good(), "cannot write {}: {}", path.string(), std::strerror(errno));
  fs::rename(draft, path);
}

}  // namespace samples
