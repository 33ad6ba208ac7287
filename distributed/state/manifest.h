#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "shardgrad/core/dtype.h"
#include "shardgrad/core/error.h"
#include "shardgrad/core/shape.h"

// docs/checkpoints.md describes the format.
namespace shardgrad::detail {

inline constexpr const char* manifest_name = "manifest.json";

/// The error for a checkpoint from a newer release. Such a checkpoint is not damaged, so resuming
/// must not quietly fall back to an older one.
class NewerFormat : public Error {
 public:
  using Error::Error;
};

struct FileSummary {
  static FileSummary of(const std::filesystem::path& path);

  std::int64_t bytes;
  std::uint32_t crc32;
};

struct Manifest {
  struct Entry {
    DType dtype;
    Shape shape;
  };

  /// Errors start with `source`.
  static Manifest parse(std::string_view text, const std::string& source);
  static Manifest read(const std::filesystem::path& checkpoint);
  void write(const std::filesystem::path& checkpoint) const;

  std::int64_t step = 0;
  std::string run;
  bool compressed = false;
  std::map<std::string, Entry> tensors;
  std::map<std::string, FileSummary> files;
  /// It was the run's best when it was saved.
  bool best = false;
  /// For each module, a hash of how the ranks divided it. It is written only if some rank saved a
  /// value of its own.
  std::map<std::string, std::uint64_t> layout;
};

/// "model#3.mean" is rank 3's own value of "model.mean". The part is what precedes the first dot.
std::string own_name(std::string name, int rank);
bool is_own_name(std::string_view name);

std::string shard_name(int rank);
bool is_shard_name(std::string_view name);

}  // namespace shardgrad::detail
