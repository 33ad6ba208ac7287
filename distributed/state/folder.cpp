#include "shardgrad/distributed/state/folder.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>

#include "shardgrad/core/check.h"
#include "shardgrad/core/file.h"
#include "shardgrad/distributed/state/manifest.h"

namespace shardgrad::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* unfinished = ".partial";

// The number counts saves, so a run that went back to an earlier step still has the newest.
std::string name_of(std::int64_t number, std::int64_t step) {
  return fmt::format("checkpoint-{:06}-step-{}", number, step);
}

/// By their numbers, newest first.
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

fs::path begin_checkpoint(const fs::path& folder, std::int64_t step) {
  if (fs::create_directories(folder)) sync_folder(fs::canonical(folder).parent_path());
  for (const auto& [number, abandoned] : find(folder, unfinished)) remove_checkpoint(abandoned);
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
  fs::remove(checkpoint / manifest_name,
             ignored);  // last, so that an interrupted removal is taken up again
  fs::remove(checkpoint, ignored);
}

void prune_checkpoints(const fs::path& folder, const std::string& run, int keep,
                       const std::vector<fs::path>& damaged) {
  for (const fs::path& checkpoint : list_checkpoints(folder)) {
    if (std::ranges::count(damaged, fs::weakly_canonical(checkpoint)) > 0) continue;
    try {
      if (Manifest::read(checkpoint).run == run && keep-- <= 0) remove_checkpoint(checkpoint);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nothing shows that it is ours
    }
  }
}

}  // namespace shardgrad::detail
