#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "shardgrad/core/array.h"
#include "shardgrad/core/file.h"

namespace shardgrad::detail {

// A safetensors file is a 64-bit little-endian length, a JSON header of that length, and the
// tensors' bytes back to back.

struct SafetensorsEntry {
  DType dtype = float32;
  Shape shape;
  std::int64_t offset = 0;  // from the start of the file

  std::int64_t bytes() const { return shape.numel() * element_size(dtype); }
};

using SafetensorsEntries = std::map<std::string, SafetensorsEntry>;
using SafetensorsMetadata = std::map<std::string, std::string>;

/// Checks the whole header against the file's size on opening, and reads tensors on demand.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path);

  const SafetensorsEntries& entries() const { return entries_; }
  const SafetensorsMetadata& metadata() const { return metadata_; }
  const SafetensorsEntry& entry(const std::string& name) const;
  Array read(const std::string& name) const;

 private:
  void parse_header();
  void check_coverage(std::int64_t data_start) const;

  InputFile file_;
  SafetensorsEntries entries_;
  SafetensorsMetadata metadata_;
};

/// Writes atomically. `fetch` is asked for one contiguous CPU array at a time.
void write_safetensors(const std::filesystem::path& path, const SafetensorsEntries& entries,
                       const SafetensorsMetadata& metadata,
                       const std::function<Array(const std::string& name)>& fetch);

}  // namespace shardgrad::detail
