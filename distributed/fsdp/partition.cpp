#include "shardgrad/distributed/fsdp/partition.h"

#include <algorithm>
#include <map>

#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/nn/containers.h"

namespace shardgrad::detail {
namespace {

using Chain = std::vector<nn::Module*>;  // the units around a module, outermost first

class Partitioner {
 public:
  explicit Partitioner(const dist::WrapPolicy& policy) : policy_(policy) {}

  void visit(nn::Module& module, const Chain& chain) {
    for (const auto& [name, parameter] : module.named_parameters(false)) {
      Chain& common = around_.try_emplace(&impl_of(parameter), chain).first->second;
      std::erase_if(common, [&](nn::Module* unit) { return std::ranges::count(chain, unit) == 0; });
    }
    for (const auto& [name, child] : module.named_children()) {
      Chain inner = chain;
      if (is_unit(*child, module, chain)) inner.push_back(child.get());
      visit(*child, inner);
    }
  }

  nn::Module* owner(const Tensor& parameter) const {
    return around_.at(&impl_of(parameter)).back();
  }

 private:
  bool is_unit(const nn::Module& module, const nn::Module& parent, const Chain& chain) const {
    const auto* container = dynamic_cast<const Container*>(&module);
    if (container != nullptr && !container->has_forward())
      return false;  // its hooks would never run
    if (policy_) return policy_(module);
    return chain.size() == 1 && dynamic_cast<const Container*>(&parent) != nullptr;
  }

  const dist::WrapPolicy& policy_;
  std::map<const TensorImpl*, Chain> around_;
};

}  // namespace

std::vector<UnitPlan> partition_into_units(nn::Module& model, const dist::WrapPolicy& policy) {
  Partitioner partitioner(policy);
  partitioner.visit(model, {&model});
  std::vector<UnitPlan> plans{{&model, {}}};
  for (auto& named : model.named_parameters()) {
    nn::Module* owner = partitioner.owner(named.second);
    auto plan = std::ranges::find(plans, owner, &UnitPlan::module);
    if (plan == plans.end()) plan = plans.insert(plan, {owner, {}});
    plan->parameters.push_back(std::move(named));
  }
  return plans;
}

}  // namespace shardgrad::detail
