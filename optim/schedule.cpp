#include "shardgrad/optim/schedule.h"

#include <cmath>
#include <numbers>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/optim/state_reader.h"

namespace shardgrad::optim {
namespace {

/// `remaining` maps the share of the decay that is done to the share of the rate that is left.
Schedule warm_up_then(double (*remaining)(double), std::int64_t warmup, std::int64_t total,
                      double min_lr) {
  detail::check(warmup >= 0 && total >= 0 && min_lr >= 0,
                "schedule: warmup, total and min_lr cannot be negative, got {}, {} and {}", warmup,
                total, min_lr);
  return [=](std::int64_t update, double base_lr) {
    if (update <= warmup)
      return base_lr * static_cast<double>(update) / static_cast<double>(warmup);
    if (update >= total) return min_lr;
    return min_lr + (base_lr - min_lr) * remaining(static_cast<double>(update - warmup) /
                                                   static_cast<double>(total - warmup));
  };
}

}  // namespace

Schedule warmup_cosine(std::int64_t warmup, std::int64_t total, double min_lr) {
  return warm_up_then([](double done) { return (1 + std::cos(std::numbers::pi * done)) / 2; },
                      warmup, total, min_lr);
}

Schedule warmup_linear(std::int64_t warmup, std::int64_t total, double min_lr) {
  return warm_up_then([](double done) { return 1 - done; }, warmup, total, min_lr);
}

Schedule step_decay(std::int64_t step_size, double gamma) {
  detail::check(step_size > 0, "step_decay: step_size must be positive, got {}", step_size);
  return [=](std::int64_t update, double base_lr) {
    const std::int64_t decays = (update - 1) / step_size;
    return base_lr * std::pow(gamma, decays);
  };
}

LRScheduler::LRScheduler(Optimizer& optimizer, Schedule schedule)
    : optimizer_(&optimizer), schedule_(std::move(schedule)) {
  apply();
}

void LRScheduler::step() {
  ++updates_;
  apply();
}

double LRScheduler::lr(std::size_t group) const {
  return optimizer_->param_group(group).settings.at("lr");
}

void LRScheduler::apply() {
  for (std::size_t group = 0; group < optimizer_->group_count(); ++group) {
    if (group == base_lrs_.size()) base_lrs_.push_back(lr(group));
    optimizer_->param_group(group).settings["lr"] = schedule_(updates_ + 1, base_lrs_[group]);
  }
}

StateDict LRScheduler::state_dict() const {
  return {{"last_epoch", tensor(updates_)}, {"base_lrs", from_data(base_lrs_)}};
}

void LRScheduler::load_state_dict(const StateDict& state) {
  detail::StateReader reader("scheduler", state);
  const std::int64_t updates = reader.take_count("last_epoch");
  const Tensor base_lrs = reader.take("base_lrs", {std::ssize(base_lrs_)});
  reader.finish();
  updates_ = updates;
  base_lrs_ = base_lrs.to_vector<double>();
  apply();
}

}  // namespace shardgrad::optim
