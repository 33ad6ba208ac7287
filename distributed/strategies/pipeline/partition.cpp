#include <algorithm>
#include <numeric>
#include <set>

#include "shardgrad/autograd/placement.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/distributed/groups/communicator.h"
#include "shardgrad/distributed/strategies/pipeline/pipeline.h"
#include "shardgrad/distributed/strategies/replicas.h"

// Cuts a model into pipeline stages. Every rank builds the whole model. `Pipeline::partition` then
// gives each block a stage, and drops the values of the tensors that belong to other stages.
namespace shardgrad::dist {
namespace {

using namespace detail;

bool is_within(const std::string& name, const std::string& path) {
  return name == path || name.starts_with(path + '.');
}

bool is_within_any(const std::string& name, const std::vector<std::string>& paths) {
  return std::ranges::any_of(paths, [&](const std::string& path) { return is_within(name, path); });
}

/// Appends the parameters and buffers. A tensor with several names, because it or its module is
/// tied, is listed under each of them.
void collect_state(const nn::Module& module, const std::string& prefix, nn::NamedTensors& state) {
  for (const auto& [name, child] : module.named_children())
    collect_state(*child, prefix + name + '.', state);
  for (const nn::NamedTensors& own :
       {module.named_parameters(false), module.named_buffers(false)}) {
    for (const auto& [name, tensor] : own) state.emplace_back(prefix + name, tensor);
  }
}

/// Each block's stage, such that the costliest stage is as cheap as it can be and none is empty.
std::vector<int> balance(const std::vector<std::int64_t>& costs, int stages) {
  // `fill` packs the blocks into stages of at most `limit`, and a binary search finds the lowest
  // limit that fits. It starts at the last stage, so that any spare room goes to the first stages,
  // which hold the activations of the most microbatches.
  const auto fill = [&](std::int64_t limit) {
    std::vector<int> stage_of(costs.size());
    int stage = stages - 1;
    std::int64_t load = 0;
    for (std::int64_t block = std::ssize(costs) - 1; block >= 0; --block) {
      if (load > 0 && (load + costs[block] > limit || block < stage)) {
        --stage;
        load = 0;
      }
      load += costs[block];
      stage_of[block] = stage;
    }
    return stage_of;
  };
  std::int64_t low = 0;
  for (std::int64_t high = std::accumulate(costs.begin(), costs.end(), std::int64_t{0});
       low < high;) {
    const std::int64_t middle = std::midpoint(low, high);
    if (fill(middle)[0] == 0) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return fill(low);
}

std::vector<std::string> block_paths(nn::Module& model, const std::string& container) {
  std::vector<std::string> paths;
  model.apply([&](const nn::Module& module) {
    if (module.path() != container) return;
    paths.clear();
    for (const auto& [name, child] : module.named_children())
      paths.push_back(container.empty() ? name : container + '.' + name);
  });
  return paths;
}

}  // namespace

void Pipeline::check_parameters(const nn::Module& model) const {
  std::set<const void*> placed;
  for (const Tensor& tensor : placed_) placed.insert(sharding::identity(tensor));
  // If `partition` was not called, the program built each stage itself, and any parameter is fine.
  refuse_new_parameters("Pipeline", model, [&](const Tensor& parameter) {
    return placed.empty() || placed.contains(sharding::identity(parameter));
  });
}

void Pipeline::partition(nn::Module& model, const PipelinePlan& plan) {
  const int stages = group_.size();
  const std::vector<std::string> blocks = block_paths(model, plan.blocks);
  check(std::ssize(blocks) >= stages, "Pipeline: {} stages are more than the {} blocks of '{}'",
        stages, blocks.size(), plan.blocks);
  if (stages == 1) return;

  nn::NamedTensors state;
  collect_state(model, model.path().empty() ? "" : model.path() + '.', state);
  const auto block_of = [&](const std::string& name) {
    return static_cast<std::size_t>(
        std::ranges::find_if(blocks,
                             [&](const std::string& path) { return is_within(name, path); }) -
        blocks.begin());
  };
  std::vector<std::int64_t> costs(blocks.size(), 1);
  for (const auto& [name, tensor] : state) {
    if (block_of(name) < blocks.size()) costs[block_of(name)] += tensor.full_shape().numel();
    if (is_within_any(name, plan.after)) costs.back() += tensor.full_shape().numel();
  }
  const std::vector<int> stage_of = balance(costs, stages);

  std::map<const void*, std::set<int>> holders;
  for (const auto& [name, tensor] : state) {
    std::set<int>& own = holders[sharding::identity(tensor)];
    if (is_within_any(name, plan.before)) own.insert(0);
    if (is_within_any(name, plan.after)) own.insert(stages - 1);
    if (block_of(name) < blocks.size()) own.insert(stage_of[block_of(name)]);
  }
  for (const auto& [name, tensor] : state) {
    const std::set<int>& own = holders[sharding::identity(tensor)];
    check(!own.empty(), "Pipeline: the plan gives {} to no stage", name);
    check(own.size() == 1 || own == std::set{0, stages - 1},
          "Pipeline: {} is tied across stages other than the first and last", name);
  }

  make_replicas_equal("Pipeline", model, group_);
  const auto own_blocks = std::ranges::equal_range(stage_of, group_.rank());
  stage_.begin = own_blocks.begin() - stage_of.begin();
  stage_.end = own_blocks.end() - stage_of.begin();
  for (const auto& [name, tensor] : state) {
    const auto entry = holders.extract(sharding::identity(tensor));
    if (entry.empty()) continue;
    const bool here = entry.mapped().contains(group_.rank());
    if (!here) {
      const std::string absence =
          fmt::format("{} was read on pipeline stage {}, but belongs to stage {}", name,
                      group_.rank(), *entry.mapped().begin());
      make_sharded(tensor, 0, Array({0}, tensor.dtype(), tensor.device()), Communicator::of(group_),
                   Array::released(tensor.shape(), tensor.dtype(), tensor.device(), absence));
    }
    Placement placement = placement_of(tensor);
    if (here) placement.groups.insert(placement.groups.begin(), Communicator::of(group_));
    placement.stages = Communicator::of(group_);
    placement.elsewhere = !here;
    placement.tied = here && entry.mapped().size() > 1;
    placement.duplicate = placement.tied && stage_.last;
    placed_.push_back(tensor);
    if (placement.tied) tied_.push_back(tensor);
    if (entry.mapped().size() > 1) tied_anywhere_.push_back(tensor);
    set_placement(tensor, std::move(placement));
  }
}

}  // namespace shardgrad::dist
