#include "text/token_file.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <random>
#include <sstream>

#include "text/files.h"
#include "training/require.h"

namespace samples {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view npy_magic = "\x93NUMPY";
constexpr std::int64_t llm_c_header = 1024;

/// The little-endian number of `width` bytes at `at`. Missing bytes count as zeros.
std::int64_t number_at(std::string_view bytes, std::size_t at, std::size_t width) {
  std::int64_t number = 0;
  if (at < bytes.size()) bytes.copy(reinterpret_cast<char*>(&number), width, at);
  return number;
}

void expect_ids(const fs::path& file, const IdLayout& layout, double count) {
  const auto size = static_cast<double>(file_size(file));
  const double needed = count * layout.width + layout.offset;
  require(size == needed, "{} has {:.0f} bytes, but its header and its {:.0f} ids take {:.0f}",
          file.string(), size, count, needed);
}

/// A value in the Python dictionary that is a .npy's header, without its quotes or brackets.
std::string npy_value(std::string header, const std::string& key, const fs::path& file) {
  std::erase(header, ' ');
  std::ranges::replace(header, '"', '\'');
  const std::size_t at = header.find("'" + key + "':");
  require(at != std::string::npos, "{} has no {} in its .npy header", file.string(), key);
  const std::string rest = header.substr(at + key.size() + 3);
  if (rest.starts_with('\'') || rest.starts_with('('))
    return rest.substr(1, rest.find_first_of("')", 1) - 1);
  return rest.substr(0, rest.find_first_of(",}"));
}

IdLayout npy_layout(const fs::path& file, std::string_view start) {
  const std::int64_t version = number_at(start, 6, 1);
  require(version >= 1 && version <= 3, "{} is a .npy of version {}, and only 1 to 3 are known",
          file.string(), version);
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  IdLayout layout{.offset = static_cast<std::int64_t>(8 + length_bytes) +
                            number_at(start, 8, length_bytes)};
  const std::string header = read_file(file, std::min<std::int64_t>(layout.offset, 1 << 20));
  require(std::ssize(header) == layout.offset, "{} ends within its .npy header", file.string());

  const std::string type = npy_value(header, "descr", file);
  require(type.size() == 3 && (type[0] == '<' || type[2] == '1') &&
              (type[1] == 'i' || type[1] == 'u') && std::strchr("1248", type[2]) != nullptr,
          "{} has the dtype '{}', and ids must be little-endian integers", file.string(), type);
  layout.width = type[2] - '0';
  layout.is_signed = type[1] == 'i';

  std::istringstream shape(npy_value(header, "shape", file));
  double count = 1;
  int long_sides = 0;
  for (std::string side; std::getline(shape, side, ',');) {
    const double length = std::strtod(side.c_str(), nullptr);
    count *= length;
    long_sides += length > 1 ? 1 : 0;
  }
  require(long_sides < 2 || npy_value(header, "fortran_order", file) == "False",
          "{} has fortran_order; save it in C order", file.string());
  expect_ids(file, layout, count);
  return layout;
}

}  // namespace

std::optional<IdLayout> find_id_layout(const fs::path& file) {
  const std::string start = read_file(file, 12);
  if (start.starts_with(npy_magic)) return npy_layout(file, start);
  const std::int64_t magic = number_at(start, 0, 4);
  if (magic != 20240520 && magic != 20240801) return std::nullopt;
  const bool narrow = magic == 20240520;
  const IdLayout layout{.offset = llm_c_header, .width = narrow ? 2 : 4};
  // The third number is known to be the count of ids only in these versions of the header.
  if (number_at(start, 4, 4) == (narrow ? 1 : 7)) {
    expect_ids(file, layout, static_cast<double>(number_at(start, 8, 4)));
  } else {
    require(narrow && std::cmp_greater_equal(file_size(file), llm_c_header),
            "{} has llm.c's header, but of the unknown version {}", file.string(),
            number_at(start, 4, 4));
  }
  return layout;
}

NpyWriter::NpyWriter(fs::path path, std::int64_t vocab)
    : path_(std::move(path)),
      // The draft is a hidden file, so that one that is left behind is never read as data.
      draft_(path_.parent_path() /
             fmt::format(".{}.{:08x}.partial", path_.filename().string(), std::random_device()())),
      narrow_(vocab <= 1 << 16) {
  std::error_code unknown;  // renaming would replace a device or a pipe with a file
  require(!exists(path_, unknown) || is_regular_file(path_, unknown),
          "cannot write {}: not a regular file", path_.string());
  file_ = std::fopen(draft_.c_str(), "wbx");
  check(file_ != nullptr);
  write_header();
}

NpyWriter::~NpyWriter() {
  std::fclose(file_);
  unlink(draft_.c_str());
}

void NpyWriter::check(bool succeeded) const {
  require(succeeded, "cannot write {}: {}", path_.string(), std::strerror(errno));
}

void NpyWriter::write(std::span<const std::byte> bytes) {
  check(bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file_) == 1);
}

void NpyWriter::write_header() {
  constexpr char length = 118;  // so that the ids start at byte 128, however many there are
  const std::string fields = fmt::format(
      "{{'descr': '<u{}', 'fortran_order': False, 'shape': ({},), }}", narrow_ ? 2 : 4, size_);
  const std::string header = std::string(npy_magic) + std::string{1, 0, length, 0} +
                             fmt::format("{:{}}\n", fields, length - 1);
  write(std::as_bytes(std::span(header)));
}

void NpyWriter::append(std::span<const std::int32_t> ids) {
  size_ += std::ssize(ids);
  if (narrow_) {
    const std::vector<std::uint16_t> halves(ids.begin(), ids.end());
    write(std::as_bytes(std::span(halves)));
  } else {
    write(std::as_bytes(ids));
  }
}

void NpyWriter::commit() {
  check(std::fseek(file_, 0, SEEK_SET) == 0);
  write_header();
  check(std::fflush(file_) == 0 && fsync(fileno(file_)) == 0 &&
        std::rename(draft_.c_str(), path_.c_str()) == 0);
}

}  // namespace samples
