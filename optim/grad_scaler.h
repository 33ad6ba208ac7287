#pragma once

#include <cstdint>
#include <map>

#include "shardgrad/optim/optimizer.h"

namespace shardgrad::optim {

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;
  /// When false every call passes through, so that one loop serves all precisions.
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

  Tensor scale(const Tensor& loss) const;
  void unscale_(Optimizer& optimizer);
  void step(Optimizer& optimizer);
  void update();

  // On a GPU these two wait for the card; nothing else here does.
  double get_scale() const { return options_.enabled ? scale_.item() : 1; }
  /// Whether the latest `step` left the parameters alone because a gradient was not finite.
  bool skipped() const { return skipped_.defined() && skipped_.item<bool>(); }

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  struct Progress {
    Tensor overflowed;
    bool stepped = false;
  };

  GradScalerOptions options_;
  // Scalars that follow the gradients to their device.
  Tensor scale_;
  Tensor good_steps_;
  Tensor skipped_;
  std::map<const Optimizer*, Progress> unscaled_;  // since the last update
};

}  // namespace shardgrad::optim
