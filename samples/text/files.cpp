#include "text/files.h"

#include <iconv.h>

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>

#include "training/require.h"

namespace samples {

namespace fs = std::filesystem;

static std::ifstream open_file(const fs::path& path) {
  std::error_code error;
  const bool regular = fs::is_regular_file(path, error);
  require(regular, "cannot read {}: {}", path.string(),
          error ? error.message() : "not a regular file");
  std::ifstream file(path, std::ios::binary);
  require(file.good(), "cannot read {}: {}", path.string(), std::strerror(errno));
  return file;
}

static std::string read_bytes(std::ifstream& file, std::size_t count, const fs::path& path) {
  std::string bytes(count, '\0');
  file.read(bytes.data(), std::ssize(bytes));
  require(file.good(), "cannot read {}: {}", path.string(),
          file.eof() ? "it has become shorter" : std::strerror(errno));
  return bytes;
}

std::string read_file(const fs::path& path, std::size_t most) {
  std::ifstream file = open_file(path);
  return read_bytes(file, std::min<std::size_t>(most, file_size(path)), path);
}

TextReader::TextReader(const fs::path& path)
    : path_(path), file_(open_file(path)), size_(file_size(path)) {
  using namespace std::string_view_literals;
  const std::string start = read_bytes(file_, std::min<std::size_t>(size_, 4), path);
  require(start != "\xFF\xFE\0\0"sv && start != "\0\0\xFE\xFF"sv, "{} is UTF-32; save it as UTF-8",
          path.string());
  if (start.starts_with("\xEF\xBB\xBF")) offset_ = 3;
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
    offset_ = 2;
    iconv_t converter = iconv_open("UTF-8", start[0] == '\xFF' ? "UTF-16LE" : "UTF-16BE");
    require(reinterpret_cast<std::intptr_t>(converter) != -1,
            "{} is UTF-16, which this system cannot decode; save it as UTF-8", path.string());
    utf16_ = {converter, iconv_close};
  }
}

std::string TextReader::decode(std::string bytes) {
  const bool last = offset_ + bytes.size() == size_;
  std::string text(bytes.size() / 2 * 3, '\0');  // two bytes become at most three
  char* input = bytes.data();
  char* output = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv(utf16_.get(), &input, &unread, &output, &room);
  const bool cut_short = errno == EINVAL;
  offset_ += bytes.size() - unread;
  require(unread == 0 || cut_short, "{} is not valid UTF-16 at byte {}", path_.string(), offset_);
  require(unread == 0 || !last, "{} is UTF-16, and ends in the middle of a letter", path_.string());
  text.resize(text.size() - room);
  return text;
}

std::string TextReader::next() {
  constexpr std::size_t part_bytes = 1U << 18U;
  file_.seekg(static_cast<std::streamoff>(offset_));
  std::string text = read_bytes(file_, std::min(part_bytes, size_ - offset_), path_);
  if (utf16_) {
    text = decode(std::move(text));
  } else {
    offset_ += text.size();
  }
  if (!done() && text.ends_with('\r')) {  // the next part reads it, with any '\n' after it
    text.pop_back();
    offset_ -= utf16_ ? 2 : 1;
  }
  std::size_t kept = std::min(text.find('\r'), text.size());
  for (std::size_t at = kept; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at];
  }
  text.resize(kept);
  return text;
}

std::string read_text(const fs::path& path) {
  std::string text;
  for (TextReader reader(path); !reader.done();) text += reader.next();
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

nlohmann::json parse_json(std::string text, const std::string& source) {
  const auto find_fault = [&] { return sg::find_json_fault(text, {.depth = 64}); };
  if (find_fault()) {
    text = without_non_finite(text);
    const std::optional<std::string> fault = find_fault();
    require(!fault, "{} {}", source, fault.value_or(""));
  }
  nlohmann::json json = nlohmann::json::parse(text);
  require(json.is_object(), "{} is not a JSON object", source);
  return json;
}

nlohmann::json read_json(const fs::path& path) { return parse_json(read_text(path), path); }

}  // namespace samples
