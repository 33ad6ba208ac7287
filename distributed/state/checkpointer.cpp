#include "shardgrad/distributed/state/checkpointer.h"

#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/file.h"
#include "shardgrad/core/random.h"
#include "shardgrad/distributed/state/folder.h"
#include "shardgrad/distributed/state/shards.h"

namespace shardgrad::dist {
namespace {

namespace fs = std::filesystem;
using namespace detail;
using Json = nlohmann::json;

constexpr const char* random_part = "random";

std::string without_rank(const std::string& message) {
  return message.substr(0, message.rfind(" (rank "));
}

/// What every rank's `action` returned. If one threw, all throw its message, so none goes on alone.
class Verdict {
 public:
  Verdict(const ProcessGroup& world, const std::string& label, const std::function<Json()>& action)
      : results_(world.size()) {
    Json own;
    try {
      own["result"] = action();
    } catch (const std::exception& failure) {
      own["error"] = failure.what();
      own["fatal"] = dynamic_cast<const NewerFormat*>(&failure) != nullptr;
    }
    std::vector<std::uint8_t> bytes = Json::to_cbor(own);
    const Tensor longest = tensor(std::ssize(bytes));
    world.all_reduce_async(longest, ReduceOp::max, label).wait();
    bytes.resize(longest.item<std::int64_t>());
    const Tensor all = empty({world.size(), std::ssize(bytes)}, {.dtype = uint8});
    world.all_gather_async(all, from_data(bytes), label).wait();
    for (int rank = world.size() - 1; rank >= 0; --rank) {
      Json report = Json::from_cbor(all[rank].to_vector<std::uint8_t>(), false);
      if (report.contains("error")) error = without_rank(report["error"]);
      fatal = fatal || report.value("fatal", false);
      results_[rank] = std::move(report["result"]);
    }
  }

  /// By rank.
  std::vector<Json> results(const std::string& context) const {
    check(error.empty(), "{}: {}", context, error);
    return results_;
  }

  std::string error;
  bool fatal = false;

 private:
  std::vector<Json> results_;
};

std::string new_run_id() {
  return fmt::format("{:08x}{:08x}", std::random_device()(), std::random_device()());
}

StateDict random_state(int rank) {
  const auto [seed, draws, parameters] = Generator::current().counters;
  const std::array counters{seed, draws, parameters};
  StateDict state{{std::to_string(rank),
                   from_data(std::vector<std::int64_t>(counters.begin(), counters.end()))}};
  std::vector<std::int64_t> loops;
  for (const auto& [key, passes] : LoopHistory::current().passes)
    loops.insert(loops.end(), {static_cast<std::int64_t>(key), passes});
  if (!loops.empty()) state[fmt::format("loops.{}", rank)] = from_data(loops, {-1, 2});
  return state;
}

/// A rank that did not exist then takes rank 0's counters, with which it draws numbers of its own.
void load_random_state(const StateDict& state, int rank) {
  const auto saved = state.find(state.contains(std::to_string(rank)) ? std::to_string(rank) : "0");
  check(saved != state.end() && saved->second.shape() == Shape{3}, "it has no random state");
  const std::vector<std::int64_t> counters = saved->second.to_vector<std::int64_t>();
  const auto counter = [&](int i) { return static_cast<std::uint64_t>(counters[i]); };
  Generator::current().counters = {counter(0), counter(1), counter(2)};

  // A pipeline stage that draws nothing counts no loops, so every rank takes what any has counted.
  auto& passes = LoopHistory::current().passes = {};
  for (const auto& [name, saved_loops] : state) {
    if (!name.starts_with("loops.")) continue;
    check(saved_loops.dim() == 2 && saved_loops.size(1) == 2, "its random state is misshapen");
    const std::vector<std::int64_t> loops = saved_loops.to_vector<std::int64_t>();
    for (std::size_t i = 0; i < loops.size(); i += 2)
      passes[loops[i]] = std::max(passes[loops[i]], loops[i + 1]);
  }
}

/// For each tensor: its dtype, its shape, and a number that is equal for equal parts of it.
Json describe(const StateDict& state) {
  Json listing = Json::object();
  for (const auto& [name, value] : state) {
    const Tensor local = value.local();
    check(!is_floating_point(local.dtype()) || !any(isnan(local)).item<bool>(), "{} holds NaN",
          name);
    const Placement placement = placement_of(value);
    std::uint64_t part = 0;
    for (const Run& run : placement.runs) part = derive_key(derive_key(part, run.first), run.count);
    listing[name] = {local.dtype(), std::vector(placement.shape.begin(), placement.shape.end()),
                     part};
  }
  return listing;
}

/// Lists the tensors in the manifest, and returns the parts that no lower rank has too.
StateDict divide(const StateDict& state, const std::vector<Json>& listings, int rank,
                 Manifest& manifest) {
  StateDict own;
  std::set<std::pair<std::string, std::uint64_t>> taken;
  for (int holder = 0; holder < std::ssize(listings); ++holder) {
    for (const auto& [name, facts] : listings[holder].items()) {
      manifest.tensors.try_emplace(
          name, Manifest::Entry{facts[0], facts[1].get<std::vector<std::int64_t>>()});
      if (taken.emplace(name, facts[2]).second && holder == rank &&
          state.at(name).local().numel() > 0)
        own[name] = state.at(name);
    }
  }
  return own;
}

/// The ranks share the reading.
void verify_files(const fs::path& checkpoint, const Manifest& manifest, const ProcessGroup& world) {
  int number = 0;
  for (const auto& [name, expected] : manifest.files) {
    if (number++ % world.size() != world.rank()) continue;
    const std::string path = checkpoint / name;
    const std::int64_t bytes = InputFile(path).size();
    check(bytes == expected.bytes, "{} is {}: it has {} bytes, not {}", path,
          bytes < expected.bytes ? "truncated" : "corrupt", bytes, expected.bytes);
    check(FileSummary::of(path).crc32 == expected.crc32, "{} is corrupt: its checksum differs",
          path);
  }
}

}  // namespace

Checkpointer::Checkpointer(ProcessGroup world, CheckpointerOptions options)
    : world_(std::move(world)), options_(options), run_(new_run_id()) {
  check(options.keep >= 0, "Checkpointer: keep cannot be negative, got {}", options.keep);
  const int rank = world_.rank();
  parts_[random_part] = {[rank] { return random_state(rank); },
                         [rank](const StateDict& state) { load_random_state(state, rank); }};
}

void Checkpointer::add_part(const std::string& name, const Part& part) {
  check(!name.empty() && name.find_first_of(".#") == std::string::npos &&
            parts_.try_emplace(name, part).second,
        "Checkpointer: the name '{}' is empty, is taken, or has '.' or '#'", name);
}

void Checkpointer::take_folder(const fs::path& folder) {
  folder_lock_ = lock_folder(folder);
  if (!resumed_.step) return;
  // Going back to an earlier step starts a new run, since a run prunes only its own checkpoints.
  for (const auto& [path, manifest] : read_manifests(folder, damaged_)) {
    if (manifest.run == run_ && manifest.step > *resumed_.step) run_ = new_run_id();
  }
}

std::optional<fs::path> Checkpointer::claim(const fs::path& folder) {
  const Json newest =
      Verdict(world_, "claiming a folder", [&] {
        if (world_.rank() != 0) return Json();
        take_folder(folder);
        const auto found = read_manifests(folder, damaged_);
        std::error_code not_resumed;
        if (found.empty() || fs::equivalent(found[0].first, resumed_.path, not_resumed))
          return Json();
        return Json(found[0].first.string());
      }).results("cannot save")[0];
  if (newest.is_null()) return std::nullopt;
  return newest.get<std::string>();
}

fs::path Checkpointer::save(const fs::path& folder, std::int64_t step) {
  return write(folder, step, false);
}

fs::path Checkpointer::save_best(const fs::path& folder, std::int64_t step) {
  return write(folder, step, true);
}

fs::path Checkpointer::write(const fs::path& folder, std::int64_t step, bool best) {
  check(step >= 0, "save: the step cannot be negative, got {}", step);
  const std::string label = fmt::format("the checkpoint of step {}", step);
  const std::string context = fmt::format("cannot save step {} in {}", step, folder.string());
  const auto on_all = [&](const std::function<Json()>& action) {
    return Verdict(world_, label, action).results(context);
  };
  const auto on_first = [&](const std::function<std::string()>& action) {
    return on_all([&] { return world_.rank() == 0 ? action() : ""; })[0].get<std::string>();
  };

  StateDict state;
  for (const auto& [part_name, part] : parts_) {
    for (auto& [name, value] : part.state())
      state[fmt::format("{}.{}", part_name, name)] = std::move(value);
  }
  Manifest manifest{.step = step, .compressed = options_.compress, .best = best};
  const StateDict own =
      divide(state, on_all([&] { return describe(state); }), world_.rank(), manifest);

  const fs::path draft = on_first([&] {
    take_folder(folder);
    return begin_checkpoint(folder, step);
  });
  manifest.run = run_;
  resumed_ = {};
  try {
    const std::vector<Json> written = on_all([&] {
      check(fs::is_directory(draft), "rank {} does not see {}; all ranks need one shared folder",
            world_.rank(), draft.string());
      const fs::path path = draft / shard_name(world_.rank());
      write_shard(path, own, options_.compress);
      const FileSummary summary = FileSummary::of(path);
      return Json{summary.bytes, summary.crc32};
    });
    return on_first([&] {
      for (int rank = 0; rank < world_.size(); ++rank)
        manifest.files[shard_name(rank)] = {written[rank][0], written[rank][1]};
      open_shards(draft, manifest);
      manifest.write(draft);
      const fs::path checkpoint = commit_checkpoint(draft);
      if (best) link_as_best(checkpoint);
      if (options_.keep > 0) prune_checkpoints(folder, run_, options_.keep, damaged_);
      return checkpoint.string();
    });
  } catch (const Error&) {
    if (world_.rank() == 0) remove_checkpoint(draft);
    throw;
  }
}

Resumed Checkpointer::resume(const fs::path& folder) {
  const std::string label = "resuming";
  const std::string context = "cannot resume from " + folder.string();
  const std::vector<std::string> candidates =
      Verdict(world_, label, [&] {
        if (world_.rank() != 0) return Json();
        const std::vector<fs::path> inside = list_checkpoints(folder);
        const bool is_one = inside.empty() && fs::exists(folder / manifest_name);
        return is_one ? Json::array({folder.string()})
                      : Json(std::vector<std::string>(inside.begin(), inside.end()));
      }).results(context)[0];

  Resumed resumed;
  for (const std::string& path : candidates) {
    Manifest manifest;
    const Verdict whole(world_, label, [&] {
      manifest = Manifest::read(path);
      verify_files(path, manifest, world_);
      return Json();
    });
    if (!whole.error.empty() && !whole.fatal) {
      resumed.damaged.push_back(whole.error);
      damaged_.push_back(fs::weakly_canonical(path));
      continue;
    }
    whole.results(context);
    Verdict(world_, label, [&] {
      load(open_shards(path, manifest));
      return Json();
    }).results("cannot resume from " + path);
    run_ = manifest.run;
    resumed_ = {manifest.step, path, resumed.damaged};
    return resumed_;
  }
  if (!resumed.damaged.empty())
    fail("{}: it holds no whole checkpoint: {}", context, resumed.damaged[0]);
  return resumed;
}

void Checkpointer::load(const StateDict& state) const {
  for (const auto& [part_name, part] : parts_) {
    const std::string prefix = part_name + '.';
    StateDict own;
    for (auto entry = state.lower_bound(prefix);
         entry != state.end() && entry->first.starts_with(prefix); ++entry)
      own[entry->first.substr(prefix.size())] = entry->second;
    part.load(own);
  }
}

}  // namespace shardgrad::dist
