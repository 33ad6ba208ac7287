#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace shardgrad {

/// Creates or replaces a file. It keeps its old contents until the new ones are complete on the
/// disk, even if the machine stops.
void write_file_atomically(const std::filesystem::path& path, std::string_view contents);

namespace detail {

/// A regular file, open for reading. Errors name the path and the system's reason.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return size_; }
  void read(std::int64_t offset, std::span<std::byte> into) const;
  /// Maps the whole file, which must not be empty, into memory. Writes there do not reach the file.
  std::shared_ptr<std::byte> map() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  std::int64_t size_ = 0;
};

/// Flushes a folder's list of names to the disk, so that a rename survives a crash. Errors are
/// ignored, since not every file system can do this.
void sync_folder(const std::filesystem::path& folder);

/// A file that appears under its name whole or not at all, even if the machine stops.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  /// Discards what was written unless it was committed.
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path draft_;
  int descriptor_;
};

}  // namespace detail
}  // namespace shardgrad
