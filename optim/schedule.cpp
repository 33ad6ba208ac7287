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

ReduceLROnPlateau::ReduceLROnPlateau(Optimizer& optimizer, ReduceLROnPlateauOptions options)
    : optimizer_(&optimizer), options_(options) {
  detail::check(options.factor > 0 && options.factor < 1,
                "ReduceLROnPlateau: factor must be between 0 and 1, got {}", options.factor);
  detail::check(options.patience >= 0 && options.threshold >= 0 && options.cooldown >= 0 &&
                    options.min_lr >= 0,
                "ReduceLROnPlateau: patience, threshold, cooldown and min_lr cannot be negative, "
                "got {}, {}, {} and {}",
                options.patience, options.threshold, options.cooldown, options.min_lr);
}

void ReduceLROnPlateau::step(double score) {
  const double sign = options_.higher_is_better ? 1 : -1;
  const bool improved = std::isfinite(score) &&
                        (!best_ || sign * (score - *best_) > options_.threshold * std::abs(*best_));
  if (improved) best_ = score;
  bad_scores_ = improved || cooldown_left_ > 0 ? 0 : bad_scores_ + 1;
  if (cooldown_left_ > 0) --cooldown_left_;
  if (bad_scores_ <= options_.patience) return;

  bad_scores_ = 0;
  cooldown_left_ = options_.cooldown;
  for (std::size_t group = 0; group < optimizer_->group_count(); ++group) {
    double& lr = optimizer_->param_group(group).settings.at("lr");
    lr = std::min(lr, std::max(lr * options_.factor, options_.min_lr));
  }
}

StateDict ReduceLROnPlateau::state_dict() const {
  StateDict state{{"num_bad_epochs", tensor(bad_scores_)},
                  {"cooldown_counter", tensor(cooldown_left_)}};
  if (best_) state["best"] = tensor(*best_, {.dtype = float64});
  return state;
}

void ReduceLROnPlateau::load_state_dict(const StateDict& state) {
  detail::StateReader reader("plateau scheduler", state);
  ReduceLROnPlateau loaded(*optimizer_, options_);
  loaded.bad_scores_ = reader.take_count("num_bad_epochs");
  loaded.cooldown_left_ = reader.take_count("cooldown_counter");
  if (state.contains("best")) loaded.best_ = reader.take("best").item();
  reader.finish();
  *this = loaded;
}

}  // namespace shardgrad::optim
