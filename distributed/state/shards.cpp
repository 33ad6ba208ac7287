#include "shardgrad/distributed/state/shards.h"

#include <zstd.h>

#include <algorithm>
#include <cstring>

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

/// The frames, and where each ends. Bytes are grouped by significance, and each group has a frame:
/// exponents compress well, but not when the noise of mantissas lies between them.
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
  StoredTensor(std::string name, const Manifest::Entry& entry, std::shared_ptr<LatestBlocks> latest)
      : name_(std::move(name)), entry_(entry), latest_(std::move(latest)) {}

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
  }

  bool is_whole() {
    std::ranges::sort(segments_, {}, [](const Segment& segment) { return segment.run.first; });
    std::int64_t end = 0;
    for (const Segment& segment : segments_) {
      if (segment.run.first != end) return false;
      end += segment.run.count;
    }
    return end == entry_.shape.numel();
  }

  void read(Run wanted, const Array& into) const {
    const bool direct = into.device() == cpu && into.dtype() == entry_.dtype;
    const Array values = direct ? into : Array(into.shape(), entry_.dtype, cpu);
    auto segment = std::ranges::upper_bound(
        segments_, wanted.first, {}, [](const Segment& s) { return s.run.first + s.run.count; });
    for (std::int64_t done = 0; done < wanted.count; ++segment) {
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
  std::shared_ptr<LatestBlocks> latest_;
  std::vector<Piece> pieces_;
  std::vector<Segment> segments_;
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

StateDict open_shards(const fs::path& checkpoint, const Manifest& manifest) {
  const auto latest = std::make_shared<LatestBlocks>();
  std::map<std::string, std::shared_ptr<StoredTensor>> stored;
  for (const auto& [name, entry] : manifest.tensors)
    stored[name] = std::make_shared<StoredTensor>(name, entry, latest);
  for (const auto& [file_name, summary] : manifest.files) {
    const SafetensorsReader file(checkpoint / file_name);
    for (const auto& [name, tensor] : stored) {
      if (file.entries().contains(name))
        tensor->add(checkpoint / file_name, file, manifest.compressed);
    }
  }
  StateDict state;
  for (const auto& [name, entry] : manifest.tensors) {
    check(stored[name]->is_whole(), "the shards of {} do not hold each element of '{}' once",
          checkpoint.string(), name);
    state[name] = lazy_tensor(
        entry.shape, entry.dtype,
        [tensor = stored[name]](Run run, const Array& into) { tensor->read(run, into); });
  }
  return state;
}

}  // namespace shardgrad::detail
