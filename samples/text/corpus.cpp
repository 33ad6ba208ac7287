#include "text/corpus.h"

#include <zlib.h>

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

sg::Tensor map_ids(const fs::path& file, const std::string& format) {
  if (format == "bytes") return sg::from_file(file, sg::uint8);
  if (format == "int32") return sg::from_file(file, sg::int32);
  const sg::Tensor bytes = sg::from_file(file, sg::uint8, header_bytes(file));
  require(bytes.numel() % 2 == 0, "{} has an odd number of bytes, so it does not hold uint16 ids",
          file.string());
  return bytes.view({bytes.numel() / 2, 2});
}

sg::Tensor tokenize(const fs::path& file, bool in_folder, const Tokenizer& tokenizer) {
  const std::string text = read_text(file);
  expect_text(text, file, in_folder);
  if (!tokenizer.is_bytes()) return sg::from_data(tokenizer.encode(text, file));
  return sg::from_data(std::span(reinterpret_cast<const std::uint8_t*>(text.data()), text.size()));
}

/// Returns `checksum` carried on over `ids`, whose elements are of type `Id`.
template <class Id>
std::uint32_t survey_ids(const sg::Tensor& ids, std::int64_t vocab, const fs::path& file,
                         std::uint32_t checksum) {
  const auto* bytes = static_cast<const Bytef*>(ids.data_ptr());
  const std::span values(reinterpret_cast<const Id*>(bytes), ids.size(0));
  for (const Id id : values) {
    if (std::cmp_less(id, 0) || std::cmp_greater_equal(id, vocab))
      require(false, "{} has token {}, but the model's vocabulary has only {} ids", file.string(),
              id, vocab);
  }
  return crc32_z(checksum, bytes, values.size_bytes());
}

}  // namespace

Corpus::Corpus(const std::vector<std::string>& paths, const std::string& format,
               const Tokenizer& tokenizer)
    : format_(format) {
  // A process may have about 65,000 mappings, and many ranks may be its threads.
  constexpr std::size_t kept_mappings = 256;
  for (const std::string& path : paths) {
    const std::int64_t before = size();
    std::error_code ignored;  // reading it will say what is wrong
    for (const fs::path& file :
         fs::is_directory(path, ignored) ? files_below(path) : std::vector<fs::path>{path}) {
      const bool is_text = format == "text";
      const sg::Tensor ids =
          is_text ? tokenize(file, file != path, tokenizer) : map_ids(file, format);
      ends_.push_back(size() + ids.size(0));
      files_.push_back({file, is_text || files_.size() < kept_mappings ? ids : sg::Tensor()});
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

void Corpus::for_each_part(std::int64_t first, std::int64_t count, const auto& visit) const {
  for (auto file = std::ranges::upper_bound(ends_, first) - ends_.begin(); count > 0; ++file) {
    const std::int64_t start = first - (file == 0 ? 0 : ends_[file - 1]);
    const std::int64_t length = std::min(count, ends_.at(file) - first);
    if (length > 0) visit(files_[file], start, start + length);
    first += length;
    count -= length;
  }
}

sg::Tensor Corpus::tokens(std::int64_t first, std::int64_t count) const {
  std::vector<sg::Tensor> parts;
  for_each_part(first, count, [&](const File& file, std::int64_t start, std::int64_t end) {
    const sg::Tensor ids = file.ids.defined() ? file.ids : map_ids(file.path, format_);
    require(end <= ids.size(0), "{} has become shorter during the run", file.path.string());
    const sg::Tensor part = ids.slice(0, start, end).to(sg::int64);
    parts.push_back(part.dim() == 1 ? part : part.select(1, 0) + 256 * part.select(1, 1));
  });
  return parts.size() == 1 ? parts[0] : sg::cat(parts);
}

std::uint32_t Corpus::survey(std::int64_t first, std::int64_t end, std::int64_t vocab) const {
  constexpr std::int64_t most = 1 << 26;
  constexpr std::int64_t block = 1 << 20;
  std::uint32_t checksum = 0;
  const auto read = [&](const File& file, std::int64_t from, std::int64_t to) {
    // A mapping of its own, which leaves nothing resident.
    const sg::Tensor all = format_ == "text" ? file.ids : map_ids(file.path, format_);
    const auto add = all.dim() == 2             ? survey_ids<std::uint16_t>
                     : all.dtype() == sg::uint8 ? survey_ids<std::uint8_t>
                                                : survey_ids<std::int32_t>;
    checksum = add(all.slice(0, from, to), vocab, file.path, checksum);
  };
  for (std::int64_t at = first; at < std::min(end, first + most); at += block)
    for_each_part(at, std::min(block, end - at), read);
  return checksum;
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
