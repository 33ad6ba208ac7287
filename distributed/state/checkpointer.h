#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "shardgrad/autograd/serialize.h"
#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad {
namespace nn {
class Module;
}
namespace optim {
class Optimizer;
}
namespace detail {
struct CheckpointWriter;
struct Manifest;
struct SavedRun;
}  // namespace detail

namespace dist {

class DataLoader;

/// What holds for all of a `Checkpointer`'s saves.
struct CheckpointerOptions {
  /// How many of this run's checkpoints stay in a folder; 0 for all.
  int keep = 2;
  /// Compresses the tensors losslessly, with zstd.
  bool compress = false;
};

/// What holds for one save.
struct SaveOptions {
  /// Marks the checkpoint as the best. It stays, beside the newest `keep`, until this run saves
  /// another best, and the link "best" in its folder points at it.
  bool best = false;
  /// Rank 0 calls it once the files are written, on the thread that wrote them. If it returns
  /// false, the checkpoint is discarded.
  std::function<bool()> confirm;
};

/// What a rank gets of a part when it resumes under another layout. Under the layout that saved the
/// checkpoint, every rank always gets its own state back.
enum class Spread : std::uint8_t {
  /// What all ranks had. If they differed, resuming is refused.
  equal,
  /// What the lowest rank had. This is the rule for modules, optimizers and loaders.
  replicated,
  /// An equal share of all ranks' rows, in rank order. A scalar counts as one row.
  sharded,
};

/// What `Checkpointer::resume` found and loaded.
struct Resumed {
  /// The step of the checkpoint that was loaded; null if the folder holds no checkpoint.
  std::optional<std::int64_t> step;
  /// That checkpoint's own folder.
  std::filesystem::path path;
  /// What is wrong with each newer checkpoint that was passed over.
  std::vector<std::string> damaged;
  /// The parts that differed between the ranks of another layout, and are now the lowest rank's.
  std::vector<std::string> from_one_rank;
};

/// Saves and restores a whole run, the random state included. Each rank writes what it owns and
/// reads what it needs, so a checkpoint loads under any layout. All ranks must see the same folder.
/// Apart from `add`, every call is a collective, and first waits for a save that is under way.
class Checkpointer {
 public:
  explicit Checkpointer(ProcessGroup world, CheckpointerOptions options = {});

  /// Adds a part to save and restore: a module, optimizer, scheduler, scaler or loader, or anything
  /// else with `state_dict` and `load_state_dict`. It must outlive the calls below.
  template <class T>
  void add(const std::string& name, T& part, std::optional<Spread> spread = {}) {
    const auto state = [&part] {
      if constexpr (requires { part.sharded_state_dict(); }) {
        return part.sharded_state_dict();
      } else {
        return part.state_dict();
      }
    };
    constexpr bool is_module = std::is_base_of_v<nn::Module, T>;
    constexpr bool is_replicated =
        is_module || std::is_base_of_v<optim::Optimizer, T> || std::is_same_v<DataLoader, T>;
    add_part(name,
             {state, [&part](const StateDict& saved) { part.load_state_dict(saved); },
              spread.value_or(is_replicated ? Spread::replicated : Spread::equal), is_module});
  }

  /// Makes a new checkpoint in `folder`, whole or not at all, and returns its path. Only then are
  /// old ones removed. State that holds NaN is refused.
  std::filesystem::path save(const std::filesystem::path& folder, std::int64_t step,
                             const SaveOptions& options = {});
  /// As `save`, but it only copies this rank's state to the host, and another thread writes that.
  /// If the writing fails, the next call throws. If no call follows, the rank fails when its body
  /// ends.
  void save_async(const std::filesystem::path& folder, std::int64_t step,
                  const SaveOptions& options = {});
  /// Waits for `save_async`, and returns the path of its checkpoint; empty if there is none.
  std::filesystem::path wait();

  /// Finds out before training whether `save` could work: it throws if the folder cannot be written
  /// or has no room for `bytes`, or if another job is saving into it. It returns the folder's
  /// newest checkpoint, unless that is the one that was resumed. Call it before `resume`, so that
  /// an earlier job cannot save in between.
  std::optional<std::filesystem::path> claim(const std::filesystem::path& folder,
                                             std::int64_t bytes = 1);
  /// Loads the newest whole checkpoint in `folder`, or `folder` itself if that is one. It throws if
  /// there are only damaged ones, or if the state does not fit.
  Resumed resume(const std::filesystem::path& folder);

 private:
  struct Part {
    std::function<StateDict()> state;
    std::function<void(const StateDict&)> load;
    Spread spread;
    bool is_module;
  };
  class Background;

  void add_part(const std::string& name, const Part& part);
  detail::CheckpointWriter prepare(const std::filesystem::path& folder, std::int64_t step,
                                   const SaveOptions& options);
  bool has_layout_of(const detail::Manifest& manifest) const;
  void load(const detail::Manifest& manifest, Resumed& resumed) const;

  ProcessGroup world_;
  CheckpointerOptions options_;
  std::map<std::string, Part> parts_;
  std::shared_ptr<detail::SavedRun> run_;
  std::shared_ptr<Background> background_;
};

}  // namespace dist
}  // namespace shardgrad
