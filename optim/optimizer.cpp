#include "shardgrad/optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/core/half.h"
#include "shardgrad/nn/module.h"
#include "shardgrad/optim/offload.h"
#include "shardgrad/optim/state_reader.h"

namespace shardgrad::optim {

using detail::check;
using sharding::identity;

namespace {

std::string setting_key(std::size_t group, const std::string& name) {
  return fmt::format("param_groups.{}.{}", group, name);
}
std::string state_key(std::size_t parameter, const std::string& name) {
  return fmt::format("state.{}.{}", parameter, name);
}

void check_settings(const Optimizer::ParamGroup& group) {
  for (const auto& [name, value] : group.settings) {
    check(std::isfinite(value) && value >= 0,
          "optimizer: {} must be finite and not negative, got {}", name, value);
  }
}

bool needs_master(const Tensor& parameter) { return element_size(parameter.local().dtype()) == 2; }

}  // namespace

void Optimizer::add_group(ParamGroup group) {
  check(!groups_.empty() || !group.params.empty(), "optimizer: got no parameters");
  check_settings(group);
  std::set<const void*> seen;
  for (const Tensor& parameter : parameters()) seen.insert(identity(parameter));
  for (const Tensor& parameter : group.params) {
    check(parameter.is_leaf(), "optimizer: a tensor of shape {} is not a leaf", parameter.shape());
    check(seen.insert(identity(parameter)).second,
          "optimizer: a parameter of shape {} is listed twice", parameter.shape());
  }
  if (offload_) offload_->add(group.params);
  groups_.push_back(std::move(group));
}

void Optimizer::add_group(ParamGroup group, std::vector<std::string> slots) {
  add_group(std::move(group));
  if (slots != default_slots_) other_slots_[groups_.size() - 1] = std::move(slots);
}

const std::vector<std::string>& Optimizer::slot_names(const Tensor& parameter) const {
  for (const auto& [group, names] : other_slots_) {
    if (std::ranges::count(groups_[group].params, identity(parameter), identity) > 0) return names;
  }
  return default_slots_;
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

void Optimizer::offload(const nn::Module* model) {
  check(can_offload(),
        "--offload: this optimizer does not say that it can update on the host; use Adam, AdamW, "
        "SGD or Muon, or override can_offload");
  if (offload_) return;
  const auto copies =
      std::make_shared<detail::Offload>(model != nullptr ? model->call_settings() : nullptr);
  copies->add(parameters());
  offload_ = copies;

  const auto move_to_host = [](Tensor& tensor) {
    if (!tensor.defined() || tensor.device().type == DeviceType::cpu) return;
    tensor = tensor.to(cpu);
    sharding::count_as(tensor, MemoryKind::optimizer);
  };
  for (auto& [parameter, master] : masters_) move_to_host(master);
  for (auto& [parameter, state] : states_) {
    std::ranges::for_each(state.slots, move_to_host);
    move_to_host(state.skipped);
  }
}

bool Optimizer::is_on_host(const Tensor& parameter) const {
  return offload_ && offload_->has(parameter);
}

Tensor Optimizer::gradient_of(const Tensor& parameter) {
  return is_on_host(parameter) ? offload_->gradient(parameter) : parameter.grad();
}

Tensor Optimizer::fresh_slot(const Tensor& parameter, DType dtype) const {
  Tensor slot = zeros(parameter.local().shape(),
                      {.dtype = dtype, .device = is_on_host(parameter) ? cpu : parameter.device()});
  sharding::count_as(slot, MemoryKind::optimizer);
  return slot;
}

Optimizer::State Optimizer::fresh_state(const Tensor& parameter) const {
  State state;
  state.slots.resize(slot_names(parameter).size());
  for (Tensor& slot : state.slots)
    slot = fresh_slot(parameter, detail::compute_type(parameter.local().dtype()));
  return state;
}

Optimizer::State& Optimizer::state_of(const Tensor& parameter) {
  auto found = states_.find(identity(parameter));
  if (found == states_.end())
    found = states_.emplace(identity(parameter), fresh_state(parameter)).first;
  const Tensor local = parameter.local();
  for (const Tensor& slot : found->second.slots) {
    check(
        slot.shape() == local.shape() &&
            slot.device() == (is_on_host(parameter) ? cpu : local.device()) &&
            slot.dtype() == detail::compute_type(local.dtype()),
        "optimizer: a parameter of shape {} was sharded, moved or converted after it got its state",
        parameter.shape());
  }
  return found->second;
}

void Optimizer::step_unless(const Tensor& skip) {
  if (!skip.item<bool>()) step();
}

Tensor Optimizer::begin_update(const Tensor& parameter) {
  const Tensor local = is_on_host(parameter) ? offload_->value(parameter) : parameter.local();
  if (!needs_master(parameter)) return local.contiguous();
  Tensor& master = masters_[identity(parameter)];
  // If an element of the float32 copy no longer rounds to the parameter's, other code has written
  // to the parameter, and the parameter's value wins.
  master = master.defined() ? where(master.to(local.dtype()) == local, master, local)
                            : local.to(float32);
  sharding::count_as(master, MemoryKind::optimizer);
  return master;
}

void Optimizer::end_update(const Tensor& parameter, const Tensor& updated) {
  const auto copies = updated.device() == cpu ? detail::Offload::of(parameter) : nullptr;
  copies ? copies->store(parameter, updated) : sharding::set_local(parameter, updated);
}

StateDict Optimizer::sharded_state_dict() const {
  StateDict dict;
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    for (const auto& [name, value] : groups_[group].settings)
      dict[setting_key(group, name)] = tensor(value, {.dtype = float64});
  }
  const std::vector<Tensor> all = parameters();
  for (std::size_t index = 0; index < all.size(); ++index) {
    const auto placed = [&](const Tensor& local) {
      return sharding::placed_like(all[index], local);
    };
    if (const auto master = masters_.find(identity(all[index])); master != masters_.end())
      dict[state_key(index, "master")] = placed(master->second);
    const auto found = states_.find(identity(all[index]));
    if (found == states_.end()) continue;
    const Tensor& skipped = found->second.skipped;
    const std::int64_t steps =
        found->second.step - (skipped.defined() ? skipped.item<std::int64_t>() : 0);
    if (steps == 0 && skipped.defined()) continue;
    dict[state_key(index, "step")] = tensor(steps);
    const std::vector<std::string>& names = slot_names(all[index]);
    for (std::size_t slot = 0; slot < names.size(); ++slot)
      dict[state_key(index, names[slot])] = placed(found->second.slots[slot]);
  }
  return dict;
}

void Optimizer::load_state_dict(const StateDict& state) {
  detail::StateReader reader("optimizer", state);
  std::vector<ParamGroup> groups = groups_;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (auto& [name, value] : groups[group].settings)
      value = reader.take(setting_key(group, name)).item();
    check_settings(groups[group]);
  }
  std::map<const void*, State> states;
  std::map<const void*, Tensor> masters;
  const std::vector<Tensor> all = parameters();
  for (std::size_t index = 0; index < all.size(); ++index) {
    const auto load = [&](const std::string& name, const Tensor& local) {
      const Tensor whole = reader.take(state_key(index, name), all[index].full_shape());
      sharding::assign(sharding::placed_like(all[index], local), whole);
    };
    if (state.contains(state_key(index, "master"))) {
      const Tensor master = fresh_slot(all[index], float32);
      load("master", master);
      if (needs_master(all[index])) masters[identity(all[index])] = master;
    }
    if (!state.contains(state_key(index, "step"))) continue;
    State& loaded = states[identity(all[index])] = fresh_state(all[index]);
    loaded.step = reader.take_count(state_key(index, "step"));
    const std::vector<std::string>& names = slot_names(all[index]);
    for (std::size_t slot = 0; slot < names.size(); ++slot) load(names[slot], loaded.slots[slot]);
  }
  reader.finish();
  groups_ = std::move(groups);
  states_ = std::move(states);
  masters_ = std::move(masters);
}

}  // namespace shardgrad::optim
