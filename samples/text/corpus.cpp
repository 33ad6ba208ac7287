#include "text/corpus.h"

#include <algorithm>
#include <array>
#include <set>

#include "text/files.h"

namespace samples {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> files_below(const fs::path& folder) {
  std::vector<fs::path> files;
  std::set<fs::path> entered{canonical(folder)};  // links may lead in circles
  for (fs::recursive_directory_iterator entry(folder,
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

/// llm.c's files start with 256 int32s, of which this is the first.
std::int64_t header_bytes(const fs::path& file) {
  constexpr std::int64_t magic = 20240520;
  const sg::Tensor bytes = sg::from_file(file, sg::uint8);
  const bool has_header =
      bytes.numel() >= 1024 &&
      (bytes.slice(0, 0, 4) * sg::pow(256, sg::arange(4))).sum().item<std::int64_t>() == magic;
  return has_header ? 1024 : 0;
}

/// Zero bytes count only in a folder, where nobody has chosen the file by its name.
void expect_text(std::string_view text, const fs::path& file, bool in_folder) {
  // PNG, JPEG, PDF, gzip, zip, zstd and xz.
  constexpr std::array<std::string_view, 7> signatures{
      "\x89PNG", "\xFF\xD8\xFF", "%PDF-", "\x1F\x8B\x08", "PK\3\4", "\x28\xB5\x2F\xFD", "\3757zXZ"};
  const bool binary =
      std::ranges::any_of(signatures, [&](auto start) { return text.starts_with(start); }) ||
      (in_folder && text.find('\0') != std::string_view::npos);
  require(!binary, "{} is not text; unpack it, leave it out, or give --data-format bytes",
          file.string());
}

sg::Tensor read_tokens(const fs::path& file, bool in_folder, const std::string& format,
                       const Tokenizer& tokenizer) {
  if (format == "bytes") return sg::from_file(file, sg::uint8);
  if (format == "int32") return sg::from_file(file, sg::int32);
  if (format == "uint16") {
    const sg::Tensor bytes = sg::from_file(file, sg::uint8, header_bytes(file));
    require(bytes.numel() % 2 == 0, "{} has an odd number of bytes, so it does not hold uint16 ids",
            file.string());
    return bytes.view({bytes.numel() / 2, 2});
  }
  const std::string text = read_text(file);
  expect_text(text, file, in_folder);
  if (!tokenizer.is_bytes()) return sg::from_data(tokenizer.encode(text, file));
  return sg::from_data(std::span(reinterpret_cast<const std::uint8_t*>(text.data()), text.size()));
}

}  // namespace

Corpus::Corpus(const std::vector<std::string>& paths, const std::string& format,
               const Tokenizer& tokenizer) {
  for (const std::string& path : paths) {
    const std::int64_t before = size();
    std::error_code ignored;  // reading it will say what is wrong
    for (const fs::path& file :
         fs::is_directory(path, ignored) ? files_below(path) : std::vector<fs::path>{path}) {
      const sg::Tensor ids = read_tokens(file, file != path, format, tokenizer);
      ends_.push_back(size() + files_.emplace_back(ids).size(0));
    }
    require(size() > before, "{} is empty", path);
  }
}

bool Corpus::would_read(const std::string& path, const std::string& output) {
  std::error_code absent;
  const auto is_output = [&](const fs::path& file) { return equivalent(file, output, absent); };
  if (!fs::is_directory(path, absent)) return is_output(path);
  // ".." starts with a dot like a hidden name, and the folder's files include neither.
  const fs::path below = fs::relative(fs::absolute(output), path, absent);
  const auto is_left_out = [](const fs::path& name) {
    return name != "." && name.string().starts_with('.');
  };
  return (!below.empty() && std::none_of(below.begin(), below.end(), is_left_out)) ||
         std::ranges::any_of(files_below(path), is_output);  // through a link
}

sg::Tensor Corpus::tokens(std::int64_t first, std::int64_t count) const {
  std::vector<sg::Tensor> parts;
  for (auto file = std::ranges::upper_bound(ends_, first) - ends_.begin(); count > 0; ++file) {
    const std::int64_t start = first - (ends_.at(file) - files_[file].size(0));
    const sg::Tensor part = files_[file].slice(0, start, start + count).to(sg::int64);
    parts.push_back(part.dim() == 1 ? part : part.select(1, 0) + 256 * part.select(1, 1));
    first += part.size(0);
    count -= part.size(0);
  }
  return parts.size() == 1 ? parts[0] : sg::cat(parts);
}

sg::dist::Dataset Corpus::samples(std::int64_t first, std::int64_t end, std::int64_t context,
                                  std::int64_t vocab) const {
  return {
      std::max<std::int64_t>(end - first - 1, 0) / context,
      [=, *this](const std::vector<std::int64_t>& indices) {
        std::vector<sg::Tensor> rows;
        rows.reserve(indices.size());
        for (const std::int64_t index : indices)
          rows.push_back(tokens(first + index * context, context + 1));
        const sg::Tensor ids = sg::stack(rows);
        for (const auto id : {sg::min(ids).item<std::int64_t>(), sg::max(ids).item<std::int64_t>()})
          require(id >= 0 && id < vocab,
                  "the data has token {}, but the model's vocabulary has only {} ids", id, vocab);
        return std::pair(ids.slice(1, 0, context).contiguous(), ids.slice(1, 1).contiguous());
      }};
}

}  // namespace samples
