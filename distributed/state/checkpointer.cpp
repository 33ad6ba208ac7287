#include "shardgrad/distributed/state/checkpointer.h"

#include <future>

#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/random.h"
#include "shardgrad/core/rank.h"
#include "shardgrad/distributed/data/share.h"
#include "shardgrad/distributed/groups/communicator.h"
#include "shardgrad/distributed/launching/late_failure.h"
#include "shardgrad/distributed/state/checkpoint.h"
#include "shardgrad/distributed/state/folder.h"
#include "shardgrad/distributed/state/random_state.h"
#include "shardgrad/distributed/state/shards.h"
#include "shardgrad/distributed/state/verdict.h"
#include "shardgrad/distributed/state/writer.h"
#include "shardgrad/kernels/threads.h"

namespace shardgrad::dist {
namespace {

namespace fs = std::filesystem;
using namespace detail;
using Json = nlohmann::json;

constexpr const char* random_part = "random";

std::string cannot_save(const CheckpointWriter& writer) {
  return fmt::format("cannot save step {} in {}", writer.step, writer.folder.string());
}

/// Only rank 0 knows how a save has ended, so this tells the others.
fs::path share_result(const ProcessGroup& world, const std::string& context,
                      const std::function<fs::path()>& finish) {
  return Verdict(world, "the end of a save", [&] { return finish().string(); })
      .decision(context)
      .get<std::string>();
}

/// The keys of a part for which some rank saved a value of its own, with the values by rank.
std::map<std::string, std::map<int, Tensor>> own_values(const StateDict& state,
                                                        const std::string& part, int savers) {
  std::map<std::string, std::map<int, Tensor>> values;
  for (int saver = 0; saver < savers; ++saver) {
    for (const auto& [key, value] : part_of(state, own_name(part, saver)))
      values[key][saver] = value;
  }
  return values;
}

/// This rank's equal share of the rows of all `pieces`. It reads only those that it needs.
Tensor share_of_rows(const std::vector<Tensor>& pieces, const ProcessGroup& world) {
  const auto rows_in = [](const Tensor& piece) { return piece.dim() == 0 ? 1 : piece.size(0); };
  std::int64_t total = 0;
  for (const Tensor& piece : pieces) total += rows_in(piece);
  const Share share = Share::equal(total, world.rank(), world.size());
  std::vector<Tensor> taken;
  std::int64_t end = 0;
  for (const Tensor& piece : pieces) {
    const std::int64_t start = std::exchange(end, end + rows_in(piece));
    const std::int64_t from = std::max(share.first, start);
    const std::int64_t to = std::min(share.end(), end);
    if (from < to)
      taken.push_back(
          (piece.dim() == 0 ? piece.view({1}) : piece).slice(0, from - start, to - start));
  }
  if (!taken.empty()) return cat(taken);
  return (pieces[0].dim() == 0 ? pieces[0].view({1}) : pieces[0]).slice(0, 0, 0);
}

}  // namespace

/// The save that another thread is writing, if any.
class Checkpointer::Background {
 public:
  Background() = default;
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background() {
    try {
      if (result_.valid()) result_.get();
    } catch (const std::exception& failure) {
      fail_at_end(context_ + ": " + plain_message(failure));
    }
  }

  void start(const ProcessGroup& world, CheckpointWriter writer) {
    if (!group_) group_.emplace(Communicator::of(world)->twin());
    context_ = cannot_save(writer);
    auto write = [group = *group_, writer = std::move(writer), identity = this_rank()]() mutable {
      this_rank() = identity;
      set_num_threads(1);
      return CheckpointWriter(std::move(writer)).write(group);
    };
    result_ = std::async(std::launch::async, std::move(write));
  }

  fs::path finish(const ProcessGroup& world) {
    if (!result_.valid()) return {};
    return share_result(world, context_, [&] { return result_.get(); });
  }

 private:
  std::optional<ProcessGroup> group_;  // of its own, since training goes on using the world
  std::string context_;
  std::future<fs::path> result_;
};

Checkpointer::Checkpointer(ProcessGroup world, CheckpointerOptions options)
    : world_(std::move(world)),
      options_(options),
      run_(std::make_shared<SavedRun>()),
      background_(std::make_shared<Background>()) {
  check(options.keep >= 0, "Checkpointer: keep cannot be negative, got {}", options.keep);
  const int rank = world_.rank();
  parts_[random_part] = {[rank] { return random_state(rank); },
                         [rank](const StateDict& state) { load_random_counters(state, rank); }};
}

void Checkpointer::add_part(const std::string& name, const Part& part) {
  check(!name.empty() && name.find_first_of(".#") == std::string::npos &&
            parts_.try_emplace(name, part).second,
        "Checkpointer: the name '{}' is empty, is taken, or has '.' or '#'", name);
}

std::optional<fs::path> Checkpointer::claim(const fs::path& folder, std::int64_t bytes) {
  wait();
  const Json newest =
      Verdict(world_, "claiming a folder", [&] {
        if (world_.rank() != 0) return Json();
        run_->take(folder);
        remove_drafts(folder);
        check_room(folder, bytes);
        const auto found = read_manifests(folder, run_->damaged);
        std::error_code not_resumed;
        if (found.empty() || fs::equivalent(found[0].first, run_->resumed.path, not_resumed))
          return Json();
        return Json(found[0].first.string());
      }).decision("cannot save");
  if (newest.is_null()) return std::nullopt;
  return newest.get<std::string>();
}

CheckpointWriter Checkpointer::prepare(const fs::path& folder, std::int64_t step,
                                       const SaveOptions& options) {
  wait();
  check(step >= 0, "save: the step cannot be negative, got {}", step);
  CheckpointWriter writer{folder, step, options_, options, run_};
  for (const auto& [part_name, part] : parts_) {
    const StateDict state = part.state();
    if (part.is_module) writer.layout[part_name] = hash_placement(state);
    for (const auto& [key, value] : state) {
      const std::string name = fmt::format("{}.{}", part_name, key);
      check(value.defined(), "save: {} is undefined", name);
      const bool is_own = part.spread == Spread::sharded && find_placement(value) == nullptr;
      writer.state[is_own ? own_name(name, world_.rank()) : name] = value;
    }
  }
  return writer;
}

fs::path Checkpointer::save(const fs::path& folder, std::int64_t step, const SaveOptions& options) {
  CheckpointWriter writer = prepare(folder, step, options);
  return share_result(world_, cannot_save(writer), [&] { return writer.write(world_); });
}

void Checkpointer::save_async(const fs::path& folder, std::int64_t step,
                              const SaveOptions& options) {
  CheckpointWriter writer = prepare(folder, step, options);
  for (auto& [name, value] : writer.state) {
    const Array& local = local_value(value);
    const Array copy(local.shape(), local.dtype(), cpu);
    kernels::copy(local, copy);
    value = placed_like(value, copy);
  }
  background_->start(world_, std::move(writer));
}

fs::path Checkpointer::wait() { return background_->finish(world_); }

Resumed Checkpointer::resume(const fs::path& folder) {
  wait();
  const std::string context = "cannot resume from " + folder.string();
  const std::vector<std::string> candidates =
      Verdict(world_, "finding checkpoints", [&] {
        const auto found = world_.rank() == 0 ? Checkpoint::list(folder) : std::vector<fs::path>();
        return std::vector<std::string>(found.begin(), found.end());
      }).decision(context);

  Resumed resumed;
  for (const std::string& path : candidates) {
    Manifest manifest;
    const Verdict whole(world_, "verifying a checkpoint", [&] {
      manifest = Manifest::read(path);
      verify_shards(path, manifest, world_.rank(), world_.size());
      return Json();
    });
    if (!whole.error().empty() && !whole.is_newer_format()) {
      resumed.damaged.push_back(whole.error());
      run_->damaged.push_back(fs::weakly_canonical(path));
      continue;
    }
    whole.decision(context);
    resumed.step = manifest.step;
    resumed.path = path;
    load(manifest, resumed);
    run_->id = manifest.run;
    return run_->resumed = resumed;
  }
  if (!resumed.damaged.empty())
    fail("{}: it holds no whole checkpoint: {}", context, resumed.damaged[0]);
  return resumed;
}

bool Checkpointer::has_layout_of(const Manifest& manifest) const {
  if (std::ssize(manifest.files) != world_.size()) return false;
  if (manifest.layout.empty()) return true;
  LayoutHashes own;
  for (const auto& [name, part] : parts_) {
    if (part.is_module && manifest.layout.contains(name)) own[name] = hash_placement(part.state());
  }
  const auto compare = [&](const std::vector<Json>& reports) {
    LayoutHashes all;
    for (const Json& report : reports) add_next_rank(all, report);
    return std::ranges::includes(manifest.layout, all);
  };
  const std::string label = "comparing layouts";
  return Verdict(world_, label, [&] { return own; }, compare).decision(label);
}

void Checkpointer::load(const Manifest& manifest, Resumed& resumed) const {
  const bool same_layout = has_layout_of(manifest);
  const auto savers = static_cast<int>(manifest.files.size());
  const auto state_for = [&](const StateDict& all, const std::string& name, Spread spread) {
    StateDict state = part_of(all, name);
    const auto differing = own_values(all, name, savers);
    if (!same_layout && !differing.empty() && spread != Spread::sharded) {
      check(spread == Spread::replicated,
            "'{}' differed between the {} ranks that saved it, and this is another layout; resume "
            "on that one, or add '{}' as Spread::sharded or Spread::replicated",
            name + '.' + differing.begin()->first, savers, name);
      resumed.from_one_rank.push_back(name);
    }
    for (const auto& [key, by_rank] : differing) {
      if (same_layout) {
        if (by_rank.contains(world_.rank())) state[key] = by_rank.at(world_.rank());
      } else if (spread == Spread::sharded) {
        std::vector<Tensor> pieces;
        for (int saver = 0; saver < savers; ++saver) {
          if (by_rank.contains(saver) || state.contains(key))
            pieces.push_back(by_rank.contains(saver) ? by_rank.at(saver) : state.at(key));
        }
        state[key] = share_of_rows(pieces, world_);
      } else {
        state.try_emplace(key, by_rank.begin()->second);
      }
    }
    return state;
  };
  const auto load_parts = [&] {
    const StateDict all = open_shards(resumed.path, manifest, world_.rank(), world_.size());
    std::map<std::string, StateDict> states;  // all first, so that a refusal changes nothing
    for (const auto& [name, part] : parts_) states[name] = state_for(all, name, part.spread);
    for (const auto& [name, part] : parts_) {
      try {
        part.load(states[name]);
      } catch (const std::exception& failure) {
        check(!states[name].empty(), "it has no part '{}': {}", name, plain_message(failure));
        throw;
      }
    }
    return read_loops(states[random_part], world_.rank(), world_.size());
  };
  const auto merge = [](const std::vector<Json>& reports) {
    LoopCounts all;
    for (const Json& report : reports) merge_loops(all, report);
    return all;
  };
  LoopHistory::current().passes = Verdict(world_, "loading a checkpoint", load_parts, merge)
                                      .decision("cannot resume from " + resumed.path.string())
                                      .get<LoopCounts>();
}

}  // namespace shardgrad::dist
