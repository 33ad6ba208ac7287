#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "shardgrad/autograd/serialize.h"

namespace shardgrad {
namespace detail {
struct Manifest;
}

namespace dist {

/// Reads a checkpoint without its run, whatever layout saved it.
class Checkpoint {
 public:
  /// The checkpoints in a folder, newest first, or the folder itself if it is one.
  static std::vector<std::filesystem::path> list(const std::filesystem::path& folder);

  /// Reads only the manifest.
  explicit Checkpoint(std::filesystem::path path);

  /// The step that was given to `Checkpointer::save`.
  std::int64_t step() const;
  /// How many ranks saved it.
  int ranks() const;
  /// The size of its shard files together, without the manifest.
  std::int64_t bytes() const;
  /// The names that were given to `Checkpointer::add`.
  std::vector<std::string> parts() const;

  /// Throws if a file is missing, cut or changed.
  void verify() const;
  /// A part's whole tensors, each of which is read on first use. Where ranks differed, they are the
  /// lowest rank's.
  StateDict state(const std::string& part) const;
  /// Writes a part's whole tensors as a safetensors file, with one of them in memory at a time.
  void extract(const std::string& part, const std::filesystem::path& file) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const detail::Manifest> manifest_;
};

}  // namespace dist
}  // namespace shardgrad
