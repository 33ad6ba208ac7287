#include "shardgrad/distributed/strategies/fsdp/partition.h"

#include <algorithm>
#include <map>

#include "shardgrad/autograd/sharding.h"
#include "shardgrad/distributed/strategies/replicas.h"
#include "shardgrad/nn/containers.h"

// Chooses FSDP's units, gives each parameter to one of them, and groups a unit's parameters into
// flat buffers. Start at `partition_into_units`.
namespace shardgrad::detail {
namespace {

using Chain = std::vector<nn::Module*>;  // the units around a module, outermost first

bool can_be_unit(const nn::Module& module) {
  const auto* container = dynamic_cast<const Container*>(&module);
  return container == nullptr || container->has_forward();  // without one, no hook would run
}

std::int64_t parameters_outside_units(const nn::Module& module, std::int64_t least) {
  std::int64_t count = 0;
  for (const auto& [name, parameter] : module.named_parameters(false))
    count += parameter.full_shape().numel();
  for (const auto& [name, child] : module.named_children()) {
    const std::int64_t inner = parameters_outside_units(*child, least);
    if (inner < least || !can_be_unit(*child)) count += inner;
  }
  return count;
}

class Partitioner {
 public:
  explicit Partitioner(const dist::WrapPolicy& policy) : policy_(policy) {}

  void visit(nn::Module& module, const Chain& chain) {
    for (const auto& [name, parameter] : module.named_parameters(false)) {
      Chain& common = around_.try_emplace(sharding::identity(parameter), chain).first->second;
      std::erase_if(common, [&](nn::Module* unit) { return std::ranges::count(chain, unit) == 0; });
    }
    for (const auto& [name, child] : module.named_children()) {
      Chain inner = chain;
      if (is_unit(*child, module, chain)) inner.push_back(child.get());
      visit(*child, inner);
    }
  }

  nn::Module* owner(const Tensor& parameter) const {
    return around_.at(sharding::identity(parameter)).back();
  }

 private:
  bool is_unit(const nn::Module& module, const nn::Module& parent, const Chain& chain) const {
    if (!can_be_unit(module)) return false;
    if (policy_) return policy_(module);
    return chain.size() == 1 && dynamic_cast<const Container*>(&parent) != nullptr;
  }

  const dist::WrapPolicy& policy_;
  std::map<const void*, Chain> around_;  // for each parameter, the units around all its holders
};

/// Ranks that hold the same parameter must shard it at the same places, so its buffer must have the
/// same layout on all of them. Two cases would break that. The first and last pipeline stages share
/// a tied parameter, but none of its neighbours. And a parameter that is split unevenly has
/// different sizes on the tensor-parallel ranks, which would shift the neighbours that those ranks
/// share.
bool needs_own_buffer(const Tensor& parameter) {
  return sharding::is_tied(parameter) || sharding::is_split_unevenly(parameter);
}

/// Frozen parameters get buffers of their own, which are never reduced, and which ZeRO-1 and ZeRO-2
/// gather only once.
bool can_share_buffer(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.device() == b.device() &&
         a.requires_grad() == b.requires_grad() && !needs_own_buffer(a) && !needs_own_buffer(b);
}

}  // namespace

std::vector<UnitPlan> partition_into_units(nn::Module& model, const dist::WrapPolicy& policy) {
  Partitioner partitioner(policy);
  partitioner.visit(model, {&model});
  std::vector<UnitPlan> plans{{&model, {}}};
  for (const auto& named : held_here(model.named_parameters())) {
    const Tensor& parameter = named.second;
    nn::Module* owner = partitioner.owner(parameter);
    auto plan = std::ranges::find(plans, owner, &UnitPlan::module);
    if (plan == plans.end()) plan = plans.insert(plan, {owner, {}});
    auto buffer = std::ranges::find_if(
        plan->buffers, [&](const auto& others) { return can_share_buffer(others[0], parameter); });
    if (buffer == plan->buffers.end()) buffer = plan->buffers.emplace(buffer);
    buffer->push_back(parameter);
  }
  return plans;
}

}  // namespace shardgrad::detail

namespace shardgrad::dist {

WrapPolicy wrap_by_size(std::int64_t min_parameters) {
  return [=](const nn::Module& module) {
    return detail::parameters_outside_units(module, min_parameters) >= min_parameters;
  };
}

}  // namespace shardgrad::dist
