#include "text/files.h"

#include <cerrno>
#include <cstring>
#include <fstream>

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

void replace_file(const fs::path& path, const std::string& contents) {
  const fs::path draft = path.string() + ".partial";
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  require(file.good(), "cannot write {}: {}", path.string(), std::strerror(errno));
  fs::rename(draft, path);
}

}  // namespace samples
