#pragma once

#include <cstdint>
#include <functional>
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

}  // namespace shardgrad::optim
