#include "shardgrad/optim/grad_scaler.h"

#include <algorithm>
#include <cmath>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/optim/clip.h"
#include "shardgrad/optim/state_reader.h"

namespace shardgrad::optim {

using detail::check;

GradScaler::GradScaler(GradScalerOptions options)
    : options_(options), scale_(options.enabled ? options.init_scale : 1) {
  check(std::isfinite(options.init_scale) && options.init_scale > 0 && options.growth_factor > 1 &&
            options.backoff_factor > 0 && options.backoff_factor < 1 && options.growth_interval > 0,
        "GradScaler: needs init_scale > 0, growth_factor > 1, backoff_factor in (0, 1) and "
        "growth_interval > 0, got {}, {}, {} and {}",
        options.init_scale, options.growth_factor, options.backoff_factor, options.growth_interval);
}

Tensor GradScaler::scale(const Tensor& loss) const {
  return options_.enabled ? loss.to(promote_types(loss.dtype(), float32)) * scale_ : loss;
}

void GradScaler::unscale_(Optimizer& optimizer) {
  if (!options_.enabled) return;
  check(!unscaled_.contains(&optimizer),
        "GradScaler: these gradients were already unscaled; call update after each step");
  const std::vector<Tensor> parameters = optimizer.parameters();
  for (const Tensor& parameter : parameters) {
    const Tensor grad = parameter.grad();
    check(!grad.defined() || grad.dtype() != float16,
          "GradScaler: float16 gradients would underflow again; keep the parameters in float32");
  }
  for (const Tensor& parameter : parameters) {
    if (const Tensor grad = parameter.grad(); grad.defined()) grad *= 1 / scale_;
  }
  // The norm spans all shards, so every rank reaches the same verdict.
  unscaled_[&optimizer].overflowed = !std::isfinite(grad_norm(parameters).item());
}

void GradScaler::step(Optimizer& optimizer) {
  if (options_.enabled) {
    if (!unscaled_.contains(&optimizer)) unscale_(optimizer);
    Progress& progress = unscaled_[&optimizer];
    check(!std::exchange(progress.stepped, true),
          "GradScaler: step was called twice without update");
    skipped_ = progress.overflowed;
  }
  if (!skipped_) optimizer.step();
}

void GradScaler::update() {
  if (!options_.enabled) return;
  check(!unscaled_.empty(), "GradScaler: update was called without a step");
  if (std::ranges::any_of(unscaled_, [](const auto& entry) { return entry.second.overflowed; })) {
    // Below float16's smallest normal number gradients vanish, and at last 1 / scale overflows.
    if (scale_ * options_.backoff_factor >= 0x1p-14) scale_ *= options_.backoff_factor;
    good_steps_ = 0;
  } else if (++good_steps_ >= options_.growth_interval) {
    if (scale_ * options_.growth_factor < 0x1p127) scale_ *= options_.growth_factor;
    good_steps_ = 0;
  }
  unscaled_.clear();
}

StateDict GradScaler::state_dict() const {
  return {{"scale", tensor(scale_, {.dtype = float64})}, {"growth_tracker", tensor(good_steps_)}};
}

void GradScaler::load_state_dict(const StateDict& state) {
  detail::StateReader reader("scaler", state);
  const double scale = reader.take("scale").item();
  const std::int64_t good_steps = reader.take_count("growth_tracker");
  reader.finish();
  check(std::isfinite(scale) && scale > 0,
        "load_state_dict: the scaler's scale must be positive, got {}", scale);
  if (!options_.enabled) return;
  scale_ = scale;
  good_steps_ = good_steps;
}

}  // namespace shardgrad::optim
