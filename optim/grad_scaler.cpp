#include "shardgrad/optim/grad_scaler.h"

#include <cmath>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/optim/clip.h"
#include "shardgrad/optim/gradients.h"
#include "shardgrad/optim/state_reader.h"

namespace shardgrad::optim {

using detail::check;

GradScaler::GradScaler(GradScalerOptions options)
    : options_(options),
      scale_(tensor(options.init_scale, {.dtype = float64})),
      good_steps_(tensor(0)) {
  check(std::isfinite(options.init_scale) && options.init_scale > 0 && options.growth_factor > 1 &&
            options.backoff_factor > 0 && options.backoff_factor < 1 && options.growth_interval > 0,
        "GradScaler: needs init_scale > 0, growth_factor > 1, backoff_factor in (0, 1) and "
        "growth_interval > 0, got {}, {}, {} and {}",
        options.init_scale, options.growth_factor, options.backoff_factor, options.growth_interval);
}

Tensor GradScaler::scale(const Tensor& loss) const {
  if (!options_.enabled) return loss;
  const DType wide = promote_types(loss.dtype(), float32);
  return loss.to(wide) * scale_.to(wide).to(loss.device());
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
  detail::scale_gradients(parameters, 1 / scale_);
  // One infinite or NaN element makes the norm so too. The norm covers the shards of all ranks, so
  // every rank makes the same decision.
  unscaled_[&optimizer].overflowed = ~isfinite(grad_norm(parameters));
}

void GradScaler::step(Optimizer& optimizer) {
  if (!options_.enabled) return optimizer.step();
  if (!unscaled_.contains(&optimizer)) unscale_(optimizer);
  Progress& progress = unscaled_[&optimizer];
  check(!std::exchange(progress.stepped, true), "GradScaler: step was called twice without update");
  skipped_ = progress.overflowed;
  optimizer.step_unless(skipped_);
}

void GradScaler::update() {
  if (!options_.enabled) return;
  check(!unscaled_.empty(), "GradScaler: update was called without a step");
  Tensor overflowed;
  for (const auto& [optimizer, progress] : std::exchange(unscaled_, {})) {
    overflowed = overflowed.defined() ? overflowed | progress.overflowed.to(overflowed.device())
                                      : progress.overflowed;
  }
  const Tensor scale = scale_.to(overflowed.device());
  const Tensor good_steps = where(overflowed, 0, good_steps_.to(overflowed.device()) + 1);
  const Tensor grows = good_steps >= options_.growth_interval;
  const Tensor next = where(overflowed, scale * options_.backoff_factor,
                            where(grows, scale * options_.growth_factor, scale));
  // The scale stays between two limits. Below 2^-14, float16's smallest normal number, gradients
  // would vanish, and eventually 1 / scale would overflow. Near 2^127, float32's range ends.
  scale_ = where((overflowed & (next < 0x1p-14)) | (next >= 0x1p127), scale, next);
  good_steps_ = where(grows, 0, good_steps);
}

StateDict GradScaler::state_dict() const {
  return {{"scale", scale_.clone()}, {"growth_tracker", good_steps_.clone()}};
}

void GradScaler::load_state_dict(const StateDict& state) {
  detail::StateReader reader("scaler", state);
  const double scale = reader.take("scale").item();
  const std::int64_t good_steps = reader.take_count("growth_tracker");
  reader.finish();
  check(std::isfinite(scale) && scale > 0,
        "load_state_dict: the scaler's scale must be positive, got {}", scale);
  if (!options_.enabled) return;
  scale_ = tensor(scale, {.dtype = float64});
  good_steps_ = tensor(good_steps);
}

}  // namespace shardgrad::optim
