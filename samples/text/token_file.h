#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>

namespace samples {

/// How little-endian ids lie in a file, from `offset` to its end.
struct IdLayout {
  std::int64_t offset = 0;
  std::int64_t width = 1;  ///< the bytes in one id
  bool is_signed = false;
};

/// The layout of a .npy, or of a file with one of llm.c's headers. It returns nothing for any other
/// file, and throws if the file holds anything but the ids that its header announces.
std::optional<IdLayout> find_id_layout(const std::filesystem::path& file);

/// Writes a .npy of the narrowest of uint16 and uint32 that has room for `vocab` ids. The file
/// appears whole or not at all.
class NpyWriter {
 public:
  NpyWriter(std::filesystem::path path, std::int64_t vocab);
  NpyWriter(const NpyWriter&) = delete;
  NpyWriter& operator=(const NpyWriter&) = delete;
  ~NpyWriter();

  std::int64_t size() const { return size_; }
  void append(std::span<const std::int32_t> ids);
  void commit();

 private:
  void check(bool succeeded) const;
  void write(std::span<const std::byte> bytes);
  void write_header();

  std::filesystem::path path_;
  std::filesystem::path draft_;
  bool narrow_;
  std::FILE* file_ = nullptr;
  std::int64_t size_ = 0;
};

}  // namespace samples
