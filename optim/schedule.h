#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "shardgrad/optim/optimizer.h"

namespace shardgrad::optim {

/// The learning rate of an update, counted from 1, for a group that started at `base_lr`.
using Schedule = std::function<double(std::int64_t update, double base_lr)>;

/// Rises linearly to the base rate at update `warmup`, then falls along a cosine, or a line, to
/// `min_lr` at update `total`, and stays there.
Schedule warmup_cosine(std::int64_t warmup, std::int64_t total, double min_lr = 0);
Schedule warmup_linear(std::int64_t warmup, std::int64_t total, double min_lr = 0);
/// Multiplies the rate by `gamma` after every `step_size` updates.
Schedule step_decay(std::int64_t step_size, double gamma = 0.1);

/// Sets every group's rate for the first update at once. Call `step` after each update.
class LRScheduler {
 public:
  LRScheduler(Optimizer& optimizer, Schedule schedule);

  void step();
  /// The rate that the next update will use.
  double lr(std::size_t group = 0) const;

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  void apply();

  Optimizer* optimizer_;
  Schedule schedule_;
  std::vector<double> base_lrs_;
  std::int64_t updates_ = 0;
};

struct ReduceLROnPlateauOptions {
  bool higher_is_better = false;
  double factor = 0.1;
  /// How many scores without an improvement are let pass.
  std::int64_t patience = 10;
  /// An improvement must beat the best score by more than this share of it.
  double threshold = 1e-4;
  /// How many scores after a reduction do not count against the patience.
  std::int64_t cooldown = 0;
  double min_lr = 0;
};

/// Lowers every group's rate when a score has stopped improving. All ranks must give it the same
/// scores. An `LRScheduler` on the same optimizer would undo it; a `Trainer`'s schedule does not.
class ReduceLROnPlateau {
 public:
  explicit ReduceLROnPlateau(Optimizer& optimizer, ReduceLROnPlateauOptions options = {});

  /// Call it after each validation.
  void step(double score);

  /// The rates themselves are in the optimizer's state.
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  Optimizer* optimizer_;
  ReduceLROnPlateauOptions options_;
  std::optional<double> best_;
  std::int64_t bad_scores_ = 0;
  std::int64_t cooldown_left_ = 0;
};

}  // namespace shardgrad::optim
