#include "text/data_files.h"

#include <algorithm>
#include <array>
#include <set>

#include "text/files.h"
#include "training/require.h"

namespace samples {

namespace fs = std::filesystem;

std::vector<fs::path> data_files(const fs::path& path) {
  std::error_code ignored;  // reading it will say what is wrong
  if (!is_directory(path, ignored)) return {path};
  std::vector<fs::path> files;
  std::set<fs::path> entered{canonical(path)};  // links may lead in circles
  for (fs::recursive_directory_iterator entry(path,
                                              fs::directory_options::follow_directory_symlink);
       entry != fs::recursive_directory_iterator(); ++entry) {
    if (entry->path().filename().string().starts_with('.') ||
        (entry->is_directory() && !entered.insert(canonical(entry->path())).second)) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

void for_each_text_part(const fs::path& file, bool in_folder,
                        const std::function<void(std::string_view, bool)>& visit) {
  // PNG, JPEG, PDF, gzip, zip, zstd and xz.
  constexpr std::array<std::string_view, 7> signatures{
      "\x89PNG", "\xFF\xD8\xFF", "%PDF-", "\x1F\x8B\x08", "PK\3\4", "\x28\xB5\x2F\xFD", "\3757zXZ"};
  TextReader reader(file);
  for (bool first = true; first || !reader.done(); first = false) {
    const std::string part = reader.next();
    const auto starts = [&](std::string_view signature) { return part.starts_with(signature); };
    const bool binary = (first && std::ranges::any_of(signatures, starts)) ||
                        (in_folder && part.find('\0') != std::string::npos);
    require(!binary, "{} is not text; unpack it, leave it out, or give --data-format bytes",
            file.string());
    visit(part, reader.done());
  }
}

}  // namespace samples
