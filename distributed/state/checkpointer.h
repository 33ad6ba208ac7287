#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardgrad/autograd/serialize.h"
#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::dist {

struct CheckpointerOptions {
  /// How many of this run's checkpoints stay in a folder; 0 for all.
  int keep = 2;
  /// Losslessly, with zstd.
  bool compress = false;
};

struct Resumed {
  /// Null if the folder holds no checkpoint.
  std::optional<std::int64_t> step;
  std::filesystem::path path;
  /// What is wrong with each newer one that was passed over.
  std::vector<std::string> damaged;
};

/// Saves and restores a whole run, the random state included. Each rank writes what it owns and
/// reads what it needs, so a checkpoint loads under any layout. All ranks must see the same folder.
class Checkpointer {
 public:
  explicit Checkpointer(ProcessGroup world, CheckpointerOptions options = {});

  /// A module, optimizer, scheduler, scaler or loader, or anything else with `state_dict` and
  /// `load_state_dict`. It must outlive the calls below.
  template <class T>
  void add(const std::string& name, T& part) {
    const auto state = [&part] {
      if constexpr (requires { part.sharded_state_dict(); }) {
        return part.sharded_state_dict();
      } else {
        return part.state_dict();
      }
    };
    add_part(name, {state, [&part](const StateDict& saved) { part.load_state_dict(saved); }});
  }

  /// A collective. It makes a new checkpoint in `folder`, whole or not at all, and returns its
  /// path. Only then are old ones removed. State that holds NaN is refused.
  std::filesystem::path save(const std::filesystem::path& folder, std::int64_t step);
  /// The same, for the best so far. It stays, beside the newest `keep`, until this run saves
  /// another best, and `folder`/best links to it.
  std::filesystem::path save_best(const std::filesystem::path& folder, std::int64_t step);
  /// A collective, to learn before training what `save` would find: it throws if the folder cannot
  /// be written, or if another job is saving into it. It returns the folder's newest checkpoint,
  /// unless that is the one that was resumed.
  std::optional<std::filesystem::path> claim(const std::filesystem::path& folder);
  /// A collective. It loads the newest whole checkpoint in `folder`, or `folder` itself if that is
  /// one. It throws if there are only damaged ones, or if the state does not fit.
  Resumed resume(const std::filesystem::path& folder);

 private:
  struct Part {
    std::function<StateDict()> state;
    std::function<void(const StateDict&)> load;
  };

  void add_part(const std::string& name, const Part& part);
  std::filesystem::path write(const std::filesystem::path& folder, std::int64_t step, bool best);
  /// On rank 0.
  void take_folder(const std::filesystem::path& folder);
  void load(const StateDict& state) const;

  ProcessGroup world_;
  CheckpointerOptions options_;
  std::map<std::string, Part> parts_;
  std::string run_;
  std::vector<std::filesystem::path> damaged_;
  Resumed resumed_;  // until the next save
  std::shared_ptr<void> folder_lock_;
};

}  // namespace shardgrad::dist
