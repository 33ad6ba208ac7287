#include "shardgrad/optim/optimizer.h"

#include <cmath>
#include <set>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/optim/state_reader.h"

namespace shardgrad::optim {

using detail::check;
using detail::impl_of;

namespace {

std::string setting_key(std::size_t group, const std::string& name) {
  return fmt::format("param_groups.{}.{}", group, name);
}
std::string state_key(std::size_t parameter, const std::string& name) {
  return fmt::format("state.{}.{}", parameter, name);
}

}  // namespace

void Optimizer::add_group(ParamGroup group) {
  check(!groups_.empty() || !group.params.empty(), "optimizer: got no parameters");
  for (const auto& [name, value] : group.settings) {
    check(std::isfinite(value) && value >= 0,
          "optimizer: {} must be finite and not negative, got {}", name, value);
  }
  std::set<const void*> seen;
  for (const Tensor& parameter : parameters()) seen.insert(&impl_of(parameter));
  for (const Tensor& parameter : group.params) {
    check(parameter.is_leaf(), "optimizer: a tensor of shape {} is not a leaf", parameter.shape());
    check(seen.insert(&impl_of(parameter)).second,
          "optimizer: a parameter of shape {} is listed twice", parameter.shape());
  }
  groups_.push_back(std::move(group));
}

Optimizer::ParamGroup& Optimizer::param_group(std::size_t index) {
  check(index < groups_.size(), "optimizer: there is no group {} among {}", index, groups_.size());
  return groups_[index];
}

std::vector<Tensor> Optimizer::parameters() const {
  std::vector<Tensor> all;
  for (const ParamGroup& group : groups_)
    all.insert(all.end(), group.params.begin(), group.params.end());
  return all;
}

void Optimizer::zero_grad() const {
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

Optimizer::State Optimizer::fresh_state(const Tensor& parameter) const {
  const detail::Array& local = detail::local_value(parameter);
  State state;
  state.slots.resize(slot_names_.size());
  for (Tensor& slot : state.slots)
    slot = zeros(local.shape(),
                 {.dtype = detail::compute_type(local.dtype()), .device = local.device()});
  return state;
}

Optimizer::State& Optimizer::state_of(const Tensor& parameter) {
  auto found = states_.find(&impl_of(parameter));
  if (found == states_.end())
    found = states_.emplace(&impl_of(parameter), fresh_state(parameter)).first;
  const detail::Array& local = detail::local_value(parameter);
  for (const Tensor& slot : found->second.slots) {
    check(
        slot.shape() == local.shape() && slot.device() == local.device() &&
            slot.dtype() == detail::compute_type(local.dtype()),
        "optimizer: a parameter of shape {} was sharded, moved or converted after it got its state",
        parameter.shape());
  }
  return found->second;
}

StateDict Optimizer::state_dict() const {
  StateDict dict;
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    for (const auto& [name, value] : groups_[group].settings)
      dict[setting_key(group, name)] = tensor(value, {.dtype = float64});
  }
  const std::vector<Tensor> all = parameters();
  for (std::size_t index = 0; index < all.size(); ++index) {
    const auto found = states_.find(&impl_of(all[index]));
    if (found == states_.end()) continue;
    dict[state_key(index, "step")] = tensor(found->second.step);
    for (std::size_t slot = 0; slot < slot_names_.size(); ++slot) {
      dict[state_key(index, slot_names_[slot])] =
          detail::wrap(detail::assemble(all[index], detail::array_of(found->second.slots[slot])));
    }
  }
  return dict;
}

void Optimizer::load_state_dict(const StateDict& state) {
  detail::StateReader reader("optimizer", state);
  std::vector<ParamGroup> groups = groups_;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (auto& [name, value] : groups[group].settings)
      value = reader.take(setting_key(group, name)).item();
  }
  std::map<const void*, State> states;
  const std::vector<Tensor> all = parameters();
  for (std::size_t index = 0; index < all.size(); ++index) {
    if (!state.contains(state_key(index, "step"))) continue;
    State& loaded = states[&impl_of(all[index])] = fresh_state(all[index]);
    loaded.step = reader.take_count(state_key(index, "step"));
    for (std::size_t slot = 0; slot < slot_names_.size(); ++slot) {
      const Tensor whole = reader.take(state_key(index, slot_names_[slot]), all[index].shape());
      detail::take_local(all[index], detail::array_of(whole), detail::array_of(loaded.slots[slot]));
    }
  }
  reader.finish();
  groups_ = std::move(groups);
  states_ = std::move(states);
}

}  // namespace shardgrad::optim
