#include "shardgrad/core/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "shardgrad/core/check.h"

namespace shardgrad::detail {
namespace {

void check_call(bool succeeded, const char* verb, const std::filesystem::path& path) {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  fail("cannot {} {}: {}", verb, path.string(), reason);
}

}  // namespace

// O_NONBLOCK keeps a named pipe from blocking the open; regular files ignore it.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  check_call(descriptor_ >= 0, "read", path_);
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail("cannot read {}: not a regular file", path_.string());
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(std::int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = pread(descriptor_, into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    check_call(count >= 0, "read", path_);
    check(count > 0, "cannot read {}: it ends early, at byte {}", path_.string(), offset);
    offset += count;
    into = into.subspan(count);
  }
}

std::shared_ptr<std::byte> InputFile::map() const {
  void* start =
      mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
  check_call(start != MAP_FAILED, "map", path_);
  return {static_cast<std::byte*>(start),
          [size = size_](std::byte* mapped) { munmap(mapped, size); }};
}

void sync_folder(const std::filesystem::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      draft_(fmt::format("{}.{:08x}.partial", path_.string(), std::random_device()())) {
  // Renaming would replace a device or a pipe with a file.
  std::error_code unknown;
  check(!exists(path_, unknown) || is_regular_file(path_, unknown),
        "cannot write {}: not a regular file", path_.string());
  descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  check_call(descriptor_ >= 0, "write", path_);
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (!draft_.empty()) unlink(draft_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    check_call(count >= 0, "write", path_);
    bytes = bytes.subspan(count);
  }
}

void AtomicFile::commit() {
  check_call(fsync(descriptor_) == 0 && rename(draft_.c_str(), path_.c_str()) == 0, "write", path_);
  draft_.clear();
  sync_folder(std::filesystem::absolute(path_).parent_path());
}

}  // namespace shardgrad::detail

void shardgrad::write_file_atomically(const std::filesystem::path& path,
                                      std::string_view contents) {
  detail::AtomicFile file(path);
  file.write(std::as_bytes(std::span(contents)));
  file.commit();
}
