#pragma once

#include <cstdint>
#include <map>

#include "shardgrad/optim/optimizer.h"

// Loss scaling for float16, in which numbers below about 3e-8 round to zero. Multiplying the loss
// by a large scale multiplies every gradient by it, and so lifts small gradients into range. They
// are divided by the scale again before the update. If the scale is too large a gradient overflows:
// that update is skipped and the scale is lowered. After many good steps the scale is raised.
namespace shardgrad::optim {

/// How a `GradScaler` searches for the largest scale that does not overflow.
struct GradScalerOptions {
  double init_scale = 65536;            ///< the scale of the first step
  double growth_factor = 2;             ///< multiplies the scale when it is raised; above 1
  double backoff_factor = 0.5;          ///< multiplies the scale after an overflow; below 1
  std::int64_t growth_interval = 2000;  ///< the steps in a row without overflow before a raise
  /// When false, nothing is scaled or skipped, so that one training loop serves all precisions.
  bool enabled = true;
};

/// Keeps float16 gradients from underflowing by scaling the loss, and skips updates that overflow.
/// All ranks of a sharded model skip together.
///
///     scaler.scale(loss).backward();
///     scaler.unscale_(optimizer);  // only before clipping or reading gradients
///     scaler.step(optimizer);
///     scaler.update();
class GradScaler {
 public:
  explicit GradScaler(GradScalerOptions options = {});

  /// The loss times the scale, in at least float32. Call `backward` on the result.
  Tensor scale(const Tensor& loss) const;
  /// Divides the optimizer's gradients by the scale, and notes whether any is infinite or NaN.
  /// Throws if called twice before `update`. With sharded parameters, every rank must call it.
  void unscale_(Optimizer& optimizer);
  /// Calls `unscale_` if that has not been done, and steps the optimizer unless there was overflow.
  void step(Optimizer& optimizer);
  /// Ends a step: lowers the scale after an overflow, and raises it after `growth_interval` steps
  /// without one. Call it once, after the `step` of every optimizer.
  void update();

  /// The present scale, or 1 if the scaler is disabled. On a GPU this waits for the card.
  double get_scale() const { return options_.enabled ? scale_.item() : 1; }
  /// Whether the latest `step` left the parameters alone because a gradient was not finite. On a
  /// GPU this waits for the card.
  bool skipped() const { return skipped_.defined() && skipped_.item<bool>(); }

  /// The scale, and the count of steps towards its next raise.
  StateDict state_dict() const;
  /// Restores what `state_dict` returned. A disabled scaler checks the state and then ignores it.
  void load_state_dict(const StateDict& state);

 private:
  /// How far one optimizer has got in the present step.
  struct Progress {
    Tensor overflowed;
    bool stepped = false;
  };

  GradScalerOptions options_;
  // These are tensors on the gradients' device, so that the host need not wait for a GPU to decide
  // whether to skip a step or change the scale.
  Tensor scale_;
  Tensor good_steps_;
  Tensor skipped_;
  std::map<const Optimizer*, Progress> unscaled_;  // since the last update
};

}  // namespace shardgrad::optim
