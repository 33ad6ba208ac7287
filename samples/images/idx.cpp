#include "images/idx.h"

#include <zlib.h>

#include <cerrno>
#include <cstring>
#include <memory>

namespace samples {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t largest_file = std::int64_t{1} << 32;

/// Reads a file that may be gzipped. zlib returns the bytes of any other file unchanged.
class Unzipper {
 public:
  explicit Unzipper(fs::path path)
      : path_(std::move(path)), file_(gzopen(path_.c_str(), "rb"), gzclose) {
    require(file_ != nullptr, "cannot read {}: {}", path_.string(), std::strerror(errno));
  }

  /// Reads up to `count` bytes. It allocates a piece at a time, so that a false size in a header
  /// cannot make it take more memory than the data needs.
  std::vector<std::uint8_t> read(std::int64_t count) {
    std::vector<std::uint8_t> bytes;
    while (std::ssize(bytes) < count) {
      const std::size_t before = bytes.size();
      const auto piece =
          static_cast<int>(std::min<std::int64_t>(count - std::ssize(bytes), 1 << 20));
      bytes.resize(before + piece);
      const int got = gzread(file_.get(), bytes.data() + before, piece);
      int status = Z_OK;
      const char* reason = gzerror(file_.get(), &status);
      require(status == Z_OK, "cannot read {}", reason);  // zlib's text starts with the path
      bytes.resize(before + got);
      if (got < piece) break;
    }
    return bytes;
  }

  std::vector<std::uint8_t> read_exactly(std::int64_t count) {
    std::vector<std::uint8_t> bytes = read(count);
    require(std::ssize(bytes) == count, "{} is truncated: {} bytes are missing", path_.string(),
            count - std::ssize(bytes));
    return bytes;
  }

 private:
  fs::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

/// The names of MNIST's files vary: a dash or a dot comes before `kind`, and .gz may follow it.
fs::path find_file(const fs::path& folder, const std::string& stem, const std::string& kind) {
  for (const char* separator : {"-", "."}) {
    for (const char* suffix : {"", ".gz"}) {
      fs::path path = folder / fmt::format("{}{}{}{}", stem, separator, kind, suffix);
      if (std::error_code ignored; fs::is_regular_file(path, ignored)) return path;
    }
  }
  throw sg::Error(
      fmt::format("{} has no file {}-{}, with or without .gz", folder.string(), stem, kind));
}

}  // namespace

sg::Tensor read_idx(const fs::path& path) {
  Unzipper file(path);
  const std::vector<std::uint8_t> magic = file.read_exactly(4);
  require(magic[0] == 0 && magic[1] == 0 && magic[2] == 0x08 && magic[3] >= 1 && magic[3] <= 4,
          "{} is not an IDX file of unsigned bytes in 1 to 4 dimensions", path.string());
  sg::Shape shape;
  double bytes = 1;
  for (int dim = 0; dim < magic[3]; ++dim) {
    std::int64_t size = 0;
    for (const std::uint8_t digit : file.read_exactly(4)) size = size * 256 + digit;
    shape.push_back(size);
    bytes *= static_cast<double>(std::max<std::int64_t>(size, 1));
  }
  require(bytes <= largest_file, "{} claims shape {}, over the limit of 4 GiB", path.string(),
          to_string(shape));
  sg::Tensor values = sg::from_data(file.read_exactly(shape.numel()), shape);
  require(file.read(1).empty(), "{} goes on after its {} values", path.string(), to_string(shape));
  return values;
}

sg::dist::Dataset read_mnist(const fs::path& folder, const std::string& part, std::int64_t pixels,
                             std::int64_t classes) {
  const fs::path image_path = find_file(folder, part + "-images", "idx3-ubyte");
  const fs::path label_path = find_file(folder, part + "-labels", "idx1-ubyte");
  const sg::Tensor images = read_idx(image_path);
  const sg::Tensor labels = read_idx(label_path);
  const std::int64_t count = images.size(0);
  require(count > 0 && images.numel() == count * pixels,
          "{}: expected images of {} pixels, got shape {}", image_path.string(), pixels,
          to_string(images.shape()));
  require(labels.shape() == sg::Shape{count}, "{}: expected {} labels, got shape {}",
          label_path.string(), count, to_string(labels.shape()));
  const auto largest = sg::max(labels).item<std::int64_t>();
  require(largest < classes, "{}: label {} is out of range for {} classes", label_path.string(),
          largest, classes);

  // The images stay bytes until a batch needs them.
  return {count, [raw = sg::dist::Dataset(images.view({count, pixels}), labels)](
                     const std::vector<std::int64_t>& indices) {
            const auto [batch, targets] = raw.get(indices);
            return std::pair(batch / 255, targets);
          }};
}

}  // namespace samples
