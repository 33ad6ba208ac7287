#include "shardgrad/distributed/state/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>

#include "shardgrad/core/check.h"
#include "shardgrad/core/file.h"

namespace shardgrad::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* unfinished = ".partial";

// The number counts saves, so a run that went back to an earlier step still has the newest.
std::string name_of(std::int64_t number, std::int64_t step) {
  return fmt::format("checkpoint-{:06}-step-{}", number, step);
}

/// The checkpoints whose names end in `suffix`, with their numbers, newest first.
std::vector<std::pair<std::int64_t, fs::path>> find(const fs::path& folder,
                                                    const std::string& suffix) {
  std::vector<std::pair<std::int64_t, fs::path>> found;
  if (!fs::exists(folder)) return found;
  check(fs::is_directory(folder), "{} is not a folder", folder.string());
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    std::int64_t number = 0;
    std::int64_t step = 0;
    if (std::sscanf(name.c_str(), "checkpoint-%15" SCNd64 "-step-%18" SCNd64, &number, &step) ==
            2 &&
        name == name_of(number, step) + suffix && entry.is_directory())
      found.emplace_back(number, entry.path());
  }
  std::ranges::sort(found, std::greater());
  return found;
}

/// A shard, or the draft of a shard or of the manifest.
bool is_ours(const fs::path& file) {
  if (file.extension() != unfinished) return is_shard_name(file.filename().string());
  const std::string drafted = file.stem().stem();
  return is_shard_name(drafted) || drafted == manifest_name;
}

}  // namespace

std::vector<fs::path> list_checkpoints(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (auto& [number, path] : find(folder, "")) paths.push_back(std::move(path));
  return paths;
}

std::vector<std::pair<fs::path, Manifest>> read_manifests(const fs::path& folder,
                                                          const std::vector<fs::path>& damaged) {
  std::vector<std::pair<fs::path, Manifest>> readable;
  for (const fs::path& checkpoint : list_checkpoints(folder)) {
    if (std::ranges::count(damaged, fs::weakly_canonical(checkpoint)) > 0) continue;
    try {
      readable.emplace_back(checkpoint, Manifest::read(checkpoint)).second.tensors.clear();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nothing shows whose it is
    }
  }
  return readable;
}

std::shared_ptr<void> lock_folder(const fs::path& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error)) sync_folder(fs::canonical(folder).parent_path());
  check(!error, "cannot create {}: {}", folder.string(), error.message());
  struct stat status{};
  if (access(folder.c_str(), W_OK | X_OK) != 0 || stat(folder.c_str(), &status) != 0)
    fail("cannot write to {}: {}", folder.c_str(), std::strerror(errno));

  // The system would also refuse a second lock of this same process, so those are shared.
  static std::mutex mutex;
  static std::map<std::pair<dev_t, ino_t>, std::weak_ptr<void>> held;
  const std::scoped_lock alone(mutex);
  std::weak_ptr<void>& own = held[{status.st_dev, status.st_ino}];
  if (std::shared_ptr<void> lock = own.lock()) return lock;
  const int descriptor = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  std::shared_ptr<void> lock(new int(descriptor), [](const int* open) {
    close(*open);
    delete open;
  });
  // A job that was just killed gets a moment to go. A file system without locks gives other errors.
  for (int tries = 0; flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; ++tries) {
    check(tries < 20, "another job is saving into {}; give each job a folder of its own",
          folder.string());
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  own = lock;
  return lock;
}

void check_room(const fs::path& folder, std::int64_t bytes) {
  std::error_code unknown;  // some network file systems give no figures, or zeros
  const fs::space_info space = fs::space(folder, unknown);
  const std::uintmax_t room = geteuid() == 0 ? space.free : space.available;
  check(unknown || space.capacity == 0 || std::cmp_greater_equal(room, bytes),
        "no space left for {}: it needs at least {:.1f} MB, and {:.1f} MB are free",
        folder.string(), static_cast<double>(bytes) / 1e6, static_cast<double>(room) / 1e6);
}

fs::path begin_checkpoint(const fs::path& folder, std::int64_t step) {
  remove_drafts(folder);
  std::int64_t last = 0;
  for (const char* suffix : {"", unfinished}) {
    if (const auto found = find(folder, suffix); !found.empty())
      last = std::max(last, found[0].first);
  }
  fs::path draft = folder / (name_of(last + 1, step) + unfinished);
  fs::create_directory(draft);
  return draft;
}

fs::path commit_checkpoint(const fs::path& draft) {
  fs::path checkpoint = fs::path(draft).replace_extension();
  fs::rename(draft, checkpoint);
  sync_folder(checkpoint.parent_path());
  return checkpoint;
}

void remove_checkpoint(const fs::path& checkpoint) {
  std::error_code ignored;  // what cannot be removed does no harm
  if (fs::is_symlink(checkpoint, ignored)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoint, ignored)) {
    if (is_ours(entry.path())) fs::remove(entry.path(), ignored);
  }
  // The manifest goes last, so that the next pruning finds an interrupted removal and finishes it.
  fs::remove(checkpoint / manifest_name, ignored);
  fs::remove(checkpoint, ignored);
}

void remove_drafts(const fs::path& folder) {
  for (const auto& [number, abandoned] : find(folder, unfinished)) remove_checkpoint(abandoned);
}

void link_as_best(const fs::path& checkpoint) {
  std::error_code ignored;  // the manifest says which is the best; the link is for people
  const fs::path link = checkpoint.parent_path() / "best";
  if (fs::is_symlink(link, ignored)) fs::remove(link, ignored);
  fs::create_directory_symlink(checkpoint.filename(), link, ignored);
}

void prune_checkpoints(const fs::path& folder, const std::string& run, int keep,
                       const std::vector<fs::path>& damaged) {
  bool best_found = false;
  for (const auto& [checkpoint, manifest] : read_manifests(folder, damaged)) {
    if (manifest.run != run) continue;
    const bool best = manifest.best && !std::exchange(best_found, true);
    if (keep-- <= 0 && !best) remove_checkpoint(checkpoint);
  }
}

}  // namespace shardgrad::detail
