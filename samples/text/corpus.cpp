#include "text/corpus.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>

#include "text/data_files.h"
#include "text/encoder.h"
#include "text/files.h"

namespace samples {
namespace {

namespace fs = std::filesystem;

sg::Tensor map_ids(const fs::path& file, const IdLayout& layout) {
  sg::Tensor bytes = sg::from_file(file, sg::uint8, layout.offset);
  require(bytes.numel() % layout.width == 0, "{} has {}, so it does not hold {}int{} ids",
          file.string(), layout.width == 2 ? "an odd number of bytes" : "bytes left over",
          layout.is_signed ? "" : "u", 8 * layout.width);
  return bytes;
}

sg::Tensor text_bytes(const fs::path& file, bool in_folder) {
  std::vector<std::uint8_t> bytes;
  for_each_text_part(file, in_folder, [&](std::string_view part, bool) {
    bytes.insert(bytes.end(), part.begin(), part.end());
  });
  return sg::from_data(bytes);
}

sg::Tensor text_ids(const fs::path& file, bool in_folder, TextEncoder& encoder) {
  std::vector<std::int32_t> ids;
  for_each_text_part(file, in_folder, [&](std::string_view part, bool last) {
    const std::vector<std::int32_t> more = encoder.encode(part, file, last);
    ids.insert(ids.end(), more.begin(), more.end());
  });
  return sg::from_data(ids);
}

std::span<const Bytef> bytes_in(const sg::Tensor& ids) {
  return {static_cast<const Bytef*>(ids.data_ptr()),
          static_cast<std::size_t>(ids.numel() * element_size(ids.dtype()))};
}

template <class Id>
void widen(std::span<const Bytef> bytes, std::vector<std::int64_t>& ids) {
  const std::size_t first = ids.size();
  ids.resize(first + bytes.size() / sizeof(Id));
  for (std::size_t i = first; i < ids.size(); ++i) {
    Id id = 0;
    std::memcpy(&id, bytes.data() + (i - first) * sizeof(Id), sizeof(Id));
    ids[i] = id;  // NOLINT(bugprone-signed-char-misuse): these are numbers
  }
}

/// Appends ids `first` to `end` of a file to `ids`, and returns their bytes.
std::span<const Bytef> read_ids(const sg::Tensor& all, const IdLayout& layout, std::int64_t first,
                                std::int64_t end, const fs::path& file,
                                std::vector<std::int64_t>& ids) {
  require(end * layout.width <= std::ssize(bytes_in(all)), "{} has become shorter during the run",
          file.string());
  const auto bytes = bytes_in(all).subspan(first * layout.width, (end - first) * layout.width);
  if (layout.width == 1) (layout.is_signed ? widen<std::int8_t> : widen<std::uint8_t>)(bytes, ids);
  if (layout.width == 2)
    (layout.is_signed ? widen<std::int16_t> : widen<std::uint16_t>)(bytes, ids);
  if (layout.width == 4)
    (layout.is_signed ? widen<std::int32_t> : widen<std::uint32_t>)(bytes, ids);
  if (layout.width == 8) widen<std::int64_t>(bytes, ids);
  return bytes;
}

bool starts_like_conversations(const fs::path& file) {
  std::string line;
  try {
    line = TextReader(file).next();
  } catch (const sg::Error&) {
    return false;  // whoever reads it will say what is wrong
  }
  line.erase(0, line.find_first_not_of(" \t\r\n"));
  line = line.substr(0, line.find('\n'));
  const auto has = [&](const char* key) { return line.find(key) != std::string::npos; };
  return line.starts_with('{') &&
         (has(R"("messages")") || (has(R"("prompt")") && has(R"("completion")")));
}

}  // namespace

Corpus::Corpus(const std::vector<std::string>& paths, const std::string& format,
               const Tokenizer& tokenizer) {
  // Only the first files stay mapped. A process may have about 65,000 mappings in all, and ranks
  // that are threads share that limit.
  constexpr std::size_t kept_mappings = 256;
  const bool is_text = format == "text";
  IdLayout plain;
  if (format == "uint16") plain = {.width = 2};
  if (format == "int32" || (is_text && !tokenizer.is_bytes()))
    plain = {.width = 4, .is_signed = true};
  TextEncoder encoder(tokenizer);
  for (const std::string& path : paths) {
    const std::int64_t before = size();
    for (const fs::path& name : data_files(path)) {
      const auto announced = format == "bytes" ? std::nullopt : find_id_layout(name);
      File file{name, announced.value_or(plain), announced || !is_text, {}};
      file.ids = file.mapped            ? map_ids(name, file.layout)
                 : tokenizer.is_bytes() ? text_bytes(name, name != path)
                                        : text_ids(name, name != path, encoder);
      ends_.push_back(size() + std::ssize(bytes_in(file.ids)) / file.layout.width);
      if (file.mapped && files_.size() >= kept_mappings) file.ids = {};
      files_.push_back(std::move(file));
    }
    require(size() > before, "{} is empty", path);
  }
}

bool Corpus::would_read(const std::string& path, const std::string& output) {
  std::error_code absent;
  const auto is_output = [&](const fs::path& file) { return equivalent(file, output, absent); };
  if (!fs::is_directory(path, absent)) return is_output(path);
  // A path outside the folder starts with "..", so the test for hidden names leaves it out too.
  const fs::path below = fs::relative(fs::absolute(output), path, absent);
  const auto is_left_out = [](const fs::path& name) {
    return name != "." && name.string().starts_with('.');
  };
  return (!below.empty() && std::none_of(below.begin(), below.end(), is_left_out)) ||
         std::ranges::any_of(data_files(path), is_output);  // through a link
}

bool Corpus::holds_ids(const std::vector<std::string>& paths) {
  return std::ranges::any_of(paths, [](const std::string& path) {
    return std::ranges::any_of(
        data_files(path), [](const fs::path& file) { return find_id_layout(file).has_value(); });
  });
}

std::optional<fs::path> Corpus::find_conversations(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    for (const fs::path& file : data_files(path)) {
      if (starts_like_conversations(file)) return file;
    }
  }
  return std::nullopt;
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
  std::vector<std::int64_t> ids;
  for_each_part(first, count, [&](const File& file, std::int64_t start, std::int64_t end) {
    read_ids(file.ids.defined() ? file.ids : map_ids(file.path, file.layout), file.layout, start,
             end, file.path, ids);
  });
  return sg::from_data(ids);
}

std::uint32_t Corpus::survey(std::int64_t first, std::int64_t end, std::int64_t vocab) const {
  constexpr std::int64_t most = 1 << 26;
  constexpr std::int64_t block = 1 << 18;
  std::uint32_t checksum = 0;
  std::vector<std::int64_t> ids;
  const auto read = [&](const File& file, std::int64_t from, std::int64_t to) {
    // A temporary mapping, so that the pages read here do not stay in this process's memory.
    const sg::Tensor all = file.mapped ? map_ids(file.path, file.layout) : file.ids;
    ids.clear();
    const std::span bytes = read_ids(all, file.layout, from, to, file.path, ids);
    for (const std::int64_t id : ids) {
      if (id < 0 || id >= vocab)
        require(false, "{} has token {}, but the model's vocabulary has only {} ids",
                file.path.string(), id, vocab);
    }
    checksum = crc32_z(checksum, bytes.data(), bytes.size());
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
