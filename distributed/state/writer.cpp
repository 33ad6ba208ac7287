#include "shardgrad/distributed/state/writer.h"

#include <random>

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/random.h"
#include "shardgrad/distributed/state/folder.h"
#include "shardgrad/distributed/state/shards.h"
#include "shardgrad/distributed/state/verdict.h"

namespace shardgrad::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

/// What a rank does with a tensor that it has listed.
enum Duty : std::uint8_t { skip, write_for_all, write_as_own };

std::string new_run_id() {
  return fmt::format("{:08x}{:08x}", std::random_device()(), std::random_device()());
}

std::uint64_t hash_runs(const Tensor& tensor) {
  std::uint64_t hash = 0;
  for (const Run& run : placement_of(tensor).runs)
    hash = derive_key(derive_key(hash, run.first), run.count);
  return hash;
}

std::uint64_t hash_values(const Tensor& tensor) {
  const Array host = kernels::contiguous(kernels::move_to(local_value(tensor), cpu));
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(host.bytes().data()), host.bytes().size()});
}

/// For each tensor: its name, dtype and whole shape, which elements this rank has, and their hash.
Json list_tensors(const StateDict& state, bool alone) {
  Json listing = Json::array();
  for (const auto& [name, value] : state) {
    const Tensor local = value.local();
    check(!is_floating_point(local.dtype()) || !any(isnan(local)).item<bool>(), "{} holds NaN",
          name);
    const Shape shape = whole_shape(value);
    listing.push_back({name, local.dtype(), std::vector(shape.begin(), shape.end()),
                       hash_runs(value), alone ? 0 : hash_values(value)});
  }
  return listing;
}

/// Lists the tensors in the manifest, and gives each rank a duty for each of its own. Of the ranks
/// that hold the same elements the lowest writes them, and another only if its values differ.
Json assign_duties(const std::vector<Json>& reports, Manifest& manifest) {
  Json duties = Json::array();
  std::map<std::pair<std::string, std::uint64_t>, std::uint64_t> written;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    add_next_rank(manifest.layout, reports[rank]["layout"]);
    std::string own;
    for (const Json& facts : reports[rank]["tensors"]) {
      const std::string name = facts[0];
      const Manifest::Entry entry{facts[1], facts[2].get<std::vector<std::int64_t>>()};
      const Manifest::Entry& first = manifest.tensors.try_emplace(name, entry).first->second;
      Duty duty = write_as_own;
      if (entry.dtype == first.dtype && entry.shape == first.shape) {
        const auto [values, is_new] = written.try_emplace({name, facts[3]}, facts[4]);
        if (values->second == facts[4].get<std::uint64_t>()) duty = is_new ? write_for_all : skip;
      }
      if (duty == write_as_own) manifest.tensors[own_name(name, rank)] = entry;
      own.push_back(static_cast<char>(duty));
    }
    duties.push_back(own);
  }
  return duties;
}

StateDict to_write(const StateDict& state, std::string_view duties, int rank) {
  StateDict own;
  std::size_t next = 0;
  for (const auto& [name, value] : state) {
    const char duty = duties[next++];
    if (duty != skip && local_value(value).numel() > 0)
      own[duty == write_as_own ? own_name(name, rank) : name] = value;
  }
  return own;
}

}  // namespace

SavedRun::SavedRun() : id(new_run_id()) {}

void SavedRun::take(const fs::path& folder) {
  folder_lock = lock_folder(folder);
  if (!resumed.step) return;
  // Going back to an earlier step starts a new run, since a run prunes only its own checkpoints.
  for (const auto& [path, manifest] : read_manifests(folder, damaged)) {
    if (manifest.run == id && manifest.step > *resumed.step) id = new_run_id();
  }
}

std::uint64_t hash_placement(const StateDict& state) {
  std::uint64_t hash = 0;
  for (const auto& [name, value] : state) hash = derive_key(hash, hash_runs(value));
  return hash;
}

void add_next_rank(LayoutHashes& all, const LayoutHashes& own) {
  for (const auto& [module, hash] : own) all[module] = derive_key(all[module], hash);
}

fs::path CheckpointWriter::write(const dist::ProcessGroup& world) {
  const std::string label = fmt::format("the checkpoint of step {}", step);
  const auto decision = [&](const std::function<Json()>& report, const Verdict::Decide& decide) {
    const Verdict verdict(world, label, report, decide);
    check(verdict.error().empty(), "{}", verdict.error());
    return verdict.decision(label);
  };
  // In a sharded model, most ranks hold no element of most tensors. Only rank 0 lists such tensors.
  std::erase_if(state, [&](const auto& named) {
    return world.rank() > 0 && local_value(named.second).numel() == 0 &&
           whole_shape(named.second).numel() > 0;
  });

  Manifest manifest{.step = step, .compressed = options.compress, .best = this_save.best};
  const Json plan = decision(
      [&] { return Json{{"tensors", list_tensors(state, world.size() == 1)}, {"layout", layout}}; },
      [&](const std::vector<Json>& reports) {
        run->take(folder);
        run->resumed = {};
        manifest.run = run->id;
        return Json{{"duties", assign_duties(reports, manifest)},
                    {"draft", begin_checkpoint(folder, step).string()}};
      });
  const fs::path draft = plan["draft"].get<std::string>();
  // After a commit the draft has another name, and there is nothing left to remove.
  const std::shared_ptr<void> tidy(nullptr, [&](void* /*nothing*/) {
    if (world.rank() == 0) remove_checkpoint(draft);
  });

  decision(
      [&] {
        check(fs::is_directory(draft), "rank {} does not see {}; all ranks need one shared folder",
              world.rank(), draft.string());
        const fs::path path = draft / shard_name(world.rank());
        const std::string duties = plan["duties"][world.rank()];
        write_shard(path, to_write(std::exchange(state, {}), duties, world.rank()),
                    options.compress);
        const FileSummary summary = FileSummary::of(path);
        return Json{summary.bytes, summary.crc32};
      },
      [&](const std::vector<Json>& files) {
        for (int rank = 0; rank < world.size(); ++rank)
          manifest.files[shard_name(rank)] = {files[rank][0], files[rank][1]};
        return Json();
      });
  if (world.rank() > 0) return {};

  open_shards(draft, manifest);
  manifest.write(draft);
  if (this_save.confirm && !this_save.confirm()) return {};
  fs::path checkpoint = commit_checkpoint(draft);
  if (this_save.best) link_as_best(checkpoint);
  if (options.keep > 0) prune_checkpoints(folder, run->id, options.keep, run->damaged);
  return checkpoint;
}

}  // namespace shardgrad::detail
