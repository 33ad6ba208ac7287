#pragma once

#include <vector>

#include "shardgrad/optim/schedule.h"

namespace shardgrad::detail {

/// A trainer's learning rates: a schedule, times the changes that callbacks have made to it.
class Rates {
 public:
  Rates(optim::Optimizer& optimizer, const optim::Schedule& schedule);

  /// The first group's rate for the next update.
  double next() const { return scheduler_.lr(); }
  void step();
  /// Takes the optimizer's present rates as a lasting change to the schedule.
  void keep_changes();

  StateDict state_dict() const;
  /// Takes the step and the changes from `state`. The rates and decays themselves are those that
  /// the optimizer was made with, so that a resumed run can be given new ones.
  void load_state_dict(StateDict state);

 private:
  double& rate(std::size_t group) const { return optimizer_->param_group(group).settings["lr"]; }
  void apply_factors();

  optim::Optimizer* optimizer_;
  optim::LRScheduler scheduler_;
  std::vector<std::map<std::string, double>> initial_settings_;
  std::vector<double> scheduled_;
  std::vector<double> factors_;
};

}  // namespace shardgrad::detail
