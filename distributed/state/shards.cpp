#include "shardgrad/distributed/state/shards.h"

#include <zstd.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/safetensors.h"

namespace shardgrad::detail {
namespace {

namespace fs = std::filesystem;
using Bytes = std::span<std::byte>;

constexpr std::int64_t block_elements = 1 << 16;  // compressed on their own, for random access

std::string runs_key(const std::string& name) { return "#runs." + name; }
std::string blocks_key(const std::string& name) { return "#blocks." + name; }

template <class T>
Array array_from(const std::vector<T>& values, const Shape& shape, DType dtype) {
  Array array(shape, dtype, cpu);
  std::ranges::copy(std::as_bytes(std::span(values)), array.bytes().begin());
  return array;
}

/// Reads `from` as rows of `width` bytes, and writes its columns.
void transpose(Bytes from, std::size_t width, Bytes to) {
  const std::size_t rows = from.size() / width;
  for (std::size_t column = 0; column < width; ++column) {
    for (std::size_t row = 0; row < rows; ++row)
      to[column * rows + row] = from[row * width + column];
  }
}

/// Returns the zstd frames, and the offset at which each block ends. A block's bytes are grouped by
/// significance, and each group has a frame: exponents compress well, but not when the noise of
/// mantissas lies between them.
std::pair<Array, Array> compressed(const Array& values) {
  const std::int64_t element = element_size(values.dtype());
  const std::unique_ptr<ZSTD_CCtx, std::size_t (*)(ZSTD_CCtx*)> context(ZSTD_createCCtx(),
                                                                        ZSTD_freeCCtx);
  std::vector<std::byte> grouped;
  std::vector<std::byte> frames;
  std::vector<std::int64_t> ends;
  for (std::int64_t first = 0; first < values.numel(); first += block_elements) {
    const std::int64_t count = std::min(block_elements, values.numel() - first);
    grouped.resize(count * element);
    transpose(values.bytes().subspan(first * element, grouped.size()), element, grouped);
    for (std::int64_t group = 0; group < element; ++group) {
      const std::size_t start = frames.size();
      frames.resize(start + ZSTD_compressBound(count));
      const std::size_t size = ZSTD_compressCCtx(
          context.get(), &frames[start], frames.size() - start, &grouped[group * count], count, 1);
      check(ZSTD_isError(size) == 0, "zstd: {}", ZSTD_getErrorName(size));
      frames.resize(start + size);
    }
    ends.push_back(std::ssize(frames));
  }
  return {array_from(frames, {std::ssize(frames)}, uint8),
          array_from(ends, {std::ssize(ends)}, int64)};
}

/// One rank's elements of one tensor.
struct Piece {
  fs::path file;
  std::int64_t offset;
  std::int64_t count;
  std::vector<std::int64_t> block_ends;  // empty unless it is compressed
};

/// The latest block of each piece of the tensor being read, which the next run is likely to need.
struct LatestBlocks {
  struct Block {
    std::int64_t number = -1;
    std::vector<std::byte> bytes;
  };
  const void* tensor = nullptr;
  std::map<const Piece*, Block> by_piece;
};

class StoredTensor {
 public:
  StoredTensor(std::string name, const Manifest::Entry& entry, LatestBlocks& latest)
      : name_(std::move(name)), entry_(entry), latest_(&latest) {}

  void add(const fs::path& path, const SafetensorsReader& file, bool is_compressed) {
    const auto expect = [&](bool holds, const char* what) {
      check(holds, "{} does not match the manifest: the {} of '{}'", path.string(), what, name_);
    };
    const auto numbers = [&](const std::string& key) {
      expect(file.entry(key).dtype == int64, "index");
      return wrap(file.read(key)).to_vector<std::int64_t>();
    };
    const std::int64_t total = entry_.shape.numel();
    const std::vector<std::int64_t> runs = file.entries().contains(runs_key(name_))
                                               ? numbers(runs_key(name_))
                                               : std::vector<std::int64_t>{0, total};
    expect(runs.size() % 2 == 0, "runs");
    const SafetensorsEntry& stored = file.entry(name_);
    Piece piece{path, stored.offset, 0};
    for (std::size_t i = 0; i < runs.size(); i += 2) {
      expect(
          runs[i] >= 0 && runs[i + 1] >= 0 && runs[i + 1] <= total - std::max(runs[i], piece.count),
          "runs");
      if (runs[i + 1] > 0)
        segments_.push_back({{runs[i], runs[i + 1]}, pieces_.size(), piece.count});
      piece.count += runs[i + 1];
    }
    if (is_compressed) {
      piece.block_ends = numbers(blocks_key(name_));
      const auto& ends = piece.block_ends;
      expect(std::ssize(ends) == ceil_div(piece.count, block_elements) &&
                 std::ranges::is_sorted(ends) &&
                 (ends.empty() || (ends.front() > 0 && ends.back() == stored.bytes())),
             "blocks");
    } else {
      expect(stored.dtype == entry_.dtype && stored.shape.numel() == piece.count, "dtype or size");
    }
    pieces_.push_back(std::move(piece));
    sorted_ = false;
  }

  bool is_whole() {
    sort();
    std::int64_t end = 0;
    for (const Segment& segment : segments_) {
      if (segment.run.first != end) return false;
      end += segment.run.count;
    }
    return end == entry_.shape.numel();
  }

  /// `find_more` is called while an element is in none of the files that have been added.
  void read(Run wanted, const Array& into, const std::function<void()>& find_more) {
    const bool direct = into.device() == cpu && into.dtype() == entry_.dtype;
    const Array values = direct ? into : Array(into.shape(), entry_.dtype, cpu);
    for (std::int64_t done = 0; done < wanted.count;) {
      sort();
      const auto segment =
          std::ranges::upper_bound(segments_, wanted.first + done, {},
                                   [](const Segment& s) { return s.run.first + s.run.count; });
      if (segment == segments_.end() || segment->run.first > wanted.first + done) {
        find_more();
        continue;
      }
      const std::int64_t skipped = wanted.first + done - segment->run.first;
      const std::int64_t count = std::min(wanted.count - done, segment->run.count - skipped);
      read_piece(pieces_[segment->piece], segment->place + skipped,
                 values.narrow(0, done, count).bytes());
      done += count;
    }
    if (entry_.dtype == boolean) {  // any other byte in a bool is undefined behaviour
      for (std::byte& value : values.bytes()) value = static_cast<std::byte>(value != std::byte{0});
    }
    if (!direct) kernels::copy(values, into);
  }

 private:
  struct Segment {
    Run run;
    std::size_t piece;
    std::int64_t place;  // of its first element in the piece
  };

  void sort() {
    if (std::exchange(sorted_, true)) return;
    std::ranges::sort(segments_, {}, [](const Segment& segment) { return segment.run.first; });
  }

  void read_piece(const Piece& piece, std::int64_t first, Bytes into) const {
    const std::int64_t element = element_size(entry_.dtype);
    if (piece.block_ends.empty())
      return InputFile(piece.file).read(piece.offset + first * element, into);
    while (!into.empty()) {
      const Bytes rest =
          block(piece, first / block_elements).subspan(first % block_elements * element);
      const std::size_t size = std::min(rest.size(), into.size());
      std::memcpy(into.data(), rest.data(), size);
      into = into.subspan(size);
      first += static_cast<std::int64_t>(size) / element;
    }
  }

  Bytes block(const Piece& piece, std::int64_t number) const {
    if (latest_->tensor != this) *latest_ = {this};
    LatestBlocks::Block& latest = latest_->by_piece[&piece];
    if (latest.number == number) return latest.bytes;
    const std::int64_t start = number == 0 ? 0 : piece.block_ends[number - 1];
    std::vector<std::byte> frames(piece.block_ends[number] - start);
    InputFile(piece.file).read(piece.offset + start, frames);
    const std::int64_t count = std::min(block_elements, piece.count - number * block_elements);
    std::vector<std::byte> grouped(count * element_size(entry_.dtype));
    check(ZSTD_decompress(grouped.data(), grouped.size(), frames.data(), frames.size()) ==
              grouped.size(),
          "{} is corrupt: '{}' cannot be decompressed", piece.file.string(), name_);
    latest = {number, std::vector<std::byte>(grouped.size())};
    transpose(grouped, count, latest.bytes);
    return latest.bytes;
  }

  std::string name_;
  Manifest::Entry entry_;
  LatestBlocks* latest_;
  std::deque<Piece> pieces_;
  std::vector<Segment> segments_;
  bool sorted_ = true;
};

/// A checkpoint's files as one reader sees them. If all ranks opened all files, the cost of
/// resuming would grow with the square of their number.
class ShardFiles {
 public:
  ShardFiles(fs::path checkpoint, const Manifest& manifest, int reader, int readers)
      : checkpoint_(std::move(checkpoint)), compressed_(manifest.compressed) {
    for (const auto& [name, entry] : manifest.tensors)
      tensors_.try_emplace(name, name, entry, latest_);
    // Files are opened in the order in which they are likely to be needed: first file 0, which has
    // what all ranks held, and then those of the ranks whose place in their job was nearest this
    // reader's.
    const std::int64_t place = std::ssize(manifest.files) * reader / readers;
    std::int64_t number = 0;
    for (const auto& [name, summary] : manifest.files) {
      unopened_.emplace(number == 0 ? 0 : std::abs(number - place), name);
      ++number;
    }
  }

  void check_whole() {
    while (!unopened_.empty()) open_next();
    for (auto& [name, tensor] : tensors_) expect_each(is_own_name(name) || tensor.is_whole(), name);
  }

  void read(const std::string& name, Run wanted, const Array& into) {
    tensors_.at(name).read(wanted, into, [&] {
      expect_each(!unopened_.empty(), name);
      open_next();
    });
  }

 private:
  void expect_each(bool holds, const std::string& name) const {
    check(holds, "the shards of {} do not hold each element of '{}' once", checkpoint_.string(),
          name);
  }

  void open_next() {
    const fs::path path = checkpoint_ / unopened_.extract(unopened_.begin()).mapped();
    const SafetensorsReader file(path);
    for (const auto& [name, entry] : file.entries()) {
      if (const auto tensor = tensors_.find(name); tensor != tensors_.end())
        tensor->second.add(path, file, compressed_);
    }
  }

  fs::path checkpoint_;
  bool compressed_;
  LatestBlocks latest_;
  std::map<std::string, StoredTensor> tensors_;
  std::multimap<std::int64_t, std::string> unopened_;  // the likeliest first
};

}  // namespace

void write_shard(const fs::path& path, const StateDict& tensors, bool compress) {
  const auto on_host = [](const Array& array) {
    return kernels::contiguous(kernels::move_to(array, cpu));
  };
  std::map<std::string, Array> arrays;
  for (const auto& [name, tensor] : tensors) {
    arrays[name] = local_value(tensor);
    if (compress)
      std::tie(arrays[name], arrays[blocks_key(name)]) = compressed(on_host(local_value(tensor)));
    if (const Placement* placement = find_placement(tensor))
      arrays[runs_key(name)] = array_from(placement->runs, {std::ssize(placement->runs), 2}, int64);
  }
  SafetensorsEntries entries;
  for (const auto& [name, array] : arrays) entries[name] = {array.dtype(), array.shape()};
  write_safetensors(path, entries, {},
                    [&](const std::string& name) { return on_host(arrays.at(name)); });
}

void verify_shards(const fs::path& checkpoint, const Manifest& manifest, int reader, int readers) {
  int number = 0;
  for (const auto& [name, expected] : manifest.files) {
    if (number++ % readers != reader) continue;
    const std::string path = checkpoint / name;
    const std::int64_t bytes = InputFile(path).size();
    check(bytes == expected.bytes, "{} is {}: it has {} bytes, not {}", path,
          bytes < expected.bytes ? "truncated" : "corrupt", bytes, expected.bytes);
    check(FileSummary::of(path).crc32 == expected.crc32, "{} is corrupt: its checksum differs",
          path);
  }
}

StateDict open_shards(const fs::path& checkpoint, const Manifest& manifest, int reader,
                      int readers) {
  const auto files = std::make_shared<ShardFiles>(checkpoint, manifest, reader, readers);
  if (reader == 0) files->check_whole();
  StateDict state;
  for (const auto& [name, entry] : manifest.tensors) {
    state[name] = lazy_tensor(entry.shape, entry.dtype, [files, name](Run run, const Array& into) {
      files->read(name, run, into);
    });
  }
  return state;
}

StateDict part_of(const StateDict& state, const std::string& part) {
  const std::string prefix = part + '.';
  StateDict entries;
  for (auto entry = state.lower_bound(prefix);
       entry != state.end() && entry->first.starts_with(prefix); ++entry)
    entries[entry->first.substr(prefix.size())] = entry->second;
  return entries;
}

}  // namespace shardgrad::detail
