#include "shardgrad/distributed/training/rates.h"

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/core/check.h"

namespace shardgrad::detail {

Rates::Rates(optim::Optimizer& optimizer, const optim::Schedule& schedule)
    : optimizer_(&optimizer),
      scheduler_(
          optimizer, schedule ? schedule : [](std::int64_t /*update*/, double lr) { return lr; }) {
  for (std::size_t group = 0; group < optimizer.group_count(); ++group)
    initial_settings_.push_back(optimizer.param_group(group).settings);
  apply_factors();
}

void Rates::step() {
  scheduler_.step();
  apply_factors();
}

void Rates::apply_factors() {
  factors_.resize(optimizer_->group_count(), 1);
  scheduled_.resize(factors_.size());
  for (std::size_t group = 0; group < factors_.size(); ++group) {
    scheduled_[group] = rate(group);
    rate(group) *= factors_[group];
  }
}

void Rates::keep_changes() {
  for (std::size_t group = 0; group < factors_.size(); ++group) {
    if (scheduled_[group] == 0 || rate(group) == scheduled_[group] * factors_[group]) continue;
    factors_[group] = rate(group) / scheduled_[group];
    rate(group) = scheduled_[group] * factors_[group];  // rounded as a resumed run will round it
  }
}

StateDict Rates::state_dict() const {
  StateDict state = scheduler_.state_dict();
  if (std::ranges::count(factors_, 1) < std::ssize(factors_))
    state["factors"] = from_data(factors_);
  return state;
}

void Rates::load_state_dict(StateDict state) {
  if (const auto saved = state.extract("factors")) {
    check(saved.mapped().shape() == Shape{std::ssize(factors_)},
          "its schedule has factors {}, but the optimizer has {} groups", saved.mapped().shape(),
          factors_.size());
    factors_ = saved.mapped().to_vector<double>();
  }
  for (std::size_t group = 0; group < initial_settings_.size(); ++group)
    optimizer_->param_group(group).settings = initial_settings_[group];
  state["base_lrs"] = scheduler_.state_dict().at("base_lrs");
  scheduler_.load_state_dict(state);
  apply_factors();
}

}  // namespace shardgrad::detail
