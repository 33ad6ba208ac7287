#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "shardgrad/optim/optimizer.h"

namespace shardgrad::optim {

/// The learning rate of an update, counted from 1, for a group that started at `base_lr`.
using Schedule = std::function<double(std::int64_t update, double base_lr)>;

/// Rises linearly to the base rate at update `warmup`, then falls along half a cosine wave to
/// `min_lr` at update `total`, and stays there.
Schedule warmup_cosine(std::int64_t warmup, std::int64_t total, double min_lr = 0);
/// Like `warmup_cosine`, but the rate falls along a straight line.
Schedule warmup_linear(std::int64_t warmup, std::int64_t total, double min_lr = 0);
/// Multiplies the rate by `gamma` after every `step_size` updates.
Schedule step_decay(std::int64_t step_size, double gamma = 0.1);

/// Makes an optimizer's learning rates follow a schedule. The constructor takes each group's rate
/// as its base rate, and sets the rate for the first update. The optimizer must outlive it.
class LRScheduler {
 public:
  LRScheduler(Optimizer& optimizer, Schedule schedule);

  /// Sets every group's rate for the next update. Call it after each step of the optimizer.
  void step();
  /// The rate that the next update will use.
  double lr(std::size_t group = 0) const;

  /// The number of updates so far, and the groups' base rates. The schedule itself is not saved.
  StateDict state_dict() const;
  /// Restores what `state_dict` returned, and sets the rates for the next update.
  void load_state_dict(const StateDict& state);

 private:
  void apply();

  Optimizer* optimizer_;
  Schedule schedule_;
  std::vector<double> base_lrs_;
  std::int64_t updates_ = 0;
};

/// When `ReduceLROnPlateau` lowers the rates, and by how much.
struct ReduceLROnPlateauOptions {
  /// True for a score such as accuracy, and false for a loss.
  bool higher_is_better = false;
  /// What a reduction multiplies the rates by, between 0 and 1.
  double factor = 0.1;
  /// How many scores in a row may fail to improve. One more causes a reduction.
  std::int64_t patience = 10;
  /// An improvement must beat the best score by more than this share of it.
  double threshold = 1e-4;
  /// How many scores after a reduction do not count against the patience.
  std::int64_t cooldown = 0;
  /// No reduction takes a rate below this.
  double min_lr = 0;
};

/// Lowers every group's rate when a score has stopped improving. All ranks must give it the same
/// scores. An `LRScheduler` on the same optimizer would undo it; a `Trainer`'s schedule does not.
class ReduceLROnPlateau {
 public:
  explicit ReduceLROnPlateau(Optimizer& optimizer, ReduceLROnPlateauOptions options = {});

  /// Takes the latest score, and lowers the rates if the patience has run out. Call it after each
  /// validation.
  void step(double score);

  /// The best score and the counters. The rates themselves are in the optimizer's state.
  StateDict state_dict() const;
  /// Restores what `state_dict` returned. It changes nothing if it throws.
  void load_state_dict(const StateDict& state);

 private:
  Optimizer* optimizer_;
  ReduceLROnPlateauOptions options_;
  std::optional<double> best_;
  std::int64_t bad_scores_ = 0;
  std::int64_t cooldown_left_ = 0;
};

}  // namespace shardgrad::optim
