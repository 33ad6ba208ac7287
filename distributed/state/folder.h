#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "shardgrad/distributed/state/manifest.h"

// A folder of checkpoints. One rank calls these.
namespace shardgrad::detail {

/// The finished checkpoints, newest first.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& folder);

/// The manifests of the checkpoints that can be read and are not known to be `damaged`, newest
/// first, without their lists of tensors.
std::vector<std::pair<std::filesystem::path, Manifest>> read_manifests(
    const std::filesystem::path& folder, const std::vector<std::filesystem::path>& damaged);

/// Creates the folder, and keeps other processes from saving into it while the result lives.
std::shared_ptr<void> lock_folder(const std::filesystem::path& folder);

/// Throws if a file of this size would not fit.
void check_room(const std::filesystem::path& folder, std::int64_t bytes);

/// Makes the folder of the next checkpoint, under a name that marks it as unfinished.
std::filesystem::path begin_checkpoint(const std::filesystem::path& folder, std::int64_t step);
/// Renames a finished draft, durably, and returns its new path.
std::filesystem::path commit_checkpoint(const std::filesystem::path& draft);

/// Removes the files that a checkpoint consists of, and the folder if nothing else is in it.
void remove_checkpoint(const std::filesystem::path& checkpoint);
/// Removes what interrupted saves have left. The caller must hold the lock.
void remove_drafts(const std::filesystem::path& folder);
/// Points the link "best" beside a checkpoint at it, where the file system has links.
void link_as_best(const std::filesystem::path& checkpoint);
/// Removes this run's checkpoints, except the newest `keep` and the best. Damaged ones do not
/// count, and stay.
void prune_checkpoints(const std::filesystem::path& folder, const std::string& run, int keep,
                       const std::vector<std::filesystem::path>& damaged);

}  // namespace shardgrad::detail
