#include "text/files.h"

#include <iconv.h>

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

/// `bytes` start with a byte-order mark, which tells iconv their order.
static std::string from_utf16(std::string bytes, const fs::path& path) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  require(reinterpret_cast<std::intptr_t>(converter) != -1,
          "{} is UTF-16, which this system cannot decode; save it as UTF-8", path.string());
  std::string text(bytes.size() / 2 * 3, '\0');  // two bytes become at most three
  char* input = bytes.data();
  char* output = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv(converter, &input, &unread, &output, &room);
  const bool cut_short = errno == EINVAL;
  iconv_close(converter);
  require(unread == 0 || !cut_short, "{} is UTF-16, and ends in the middle of a letter",
          path.string());
  require(unread == 0, "{} is not valid UTF-16 at byte {}", path.string(), bytes.size() - unread);
  text.resize(text.size() - room);
  return text;
}

std::string read_text(const fs::path& path) {
  using namespace std::string_view_literals;
  std::string text = read_file(path);
  require(!text.starts_with("\xFF\xFE\0\0"sv) && !text.starts_with("\0\0\xFE\xFF"sv),
          "{} is UTF-32; save it as UTF-8", path.string());
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    text = from_utf16(std::move(text), path);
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
  const std::string text = without_non_finite(read_text(path));
  const std::optional<std::string> fault = sg::find_json_fault(text, {.depth = 64});
  require(!fault, "{} {}", path.string(), fault.value_or(""));
  nlohmann::json json = nlohmann::json::parse(text);
  require(json.is_object(), "{} is not a JSON object", path.string());
  return json;
}

}  // namespace samples
