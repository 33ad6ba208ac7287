#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardgrad/distributed/state/checkpointer.h"

namespace shardgrad::detail {

/// What rank 0 knows of the run whose checkpoints it saves.
struct SavedRun {
  SavedRun();
  /// Locks the folder for this job.
  void take(const std::filesystem::path& folder);

  std::string id;
  std::vector<std::filesystem::path> damaged;
  dist::Resumed resumed;  // until the next save
  std::shared_ptr<void> folder_lock;
};

/// For each module, a hash of which elements a rank holds, or of that for all ranks in order.
using LayoutHashes = std::map<std::string, std::uint64_t>;
std::uint64_t hash_placement(const StateDict& state);
void add_next_rank(LayoutHashes& all, const LayoutHashes& own);

/// One rank's share of saving one checkpoint. It can run on any thread.
struct CheckpointWriter {
  /// A collective until the shards are written. Rank 0 then finishes alone, so only it learns the
  /// result: the checkpoint's path, which is empty if `confirm` said no.
  std::filesystem::path write(const dist::ProcessGroup& world);

  std::filesystem::path folder;
  std::int64_t step;
  dist::CheckpointerOptions options;
  dist::SaveOptions this_save;
  std::shared_ptr<SavedRun> run;
  StateDict state;
  LayoutHashes layout;
};

}  // namespace shardgrad::detail
