#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "shardgrad/distributed/training/layout.h"

namespace shardgrad::training {

/// What whoever starts a run chooses, whatever the model. Each field is the flag of the same name,
/// and docs/programs.md explains them. An empty path or a 0 turns its feature off.
struct Settings {
  /// Samples per step, over all ranks and microbatches.
  std::int64_t batch = 32;
  Layout layout;
  std::int64_t seed = 0;
  /// For the program to pass to its model, which knows what its blocks are.
  bool recompute = false;
  std::int64_t workers = 0;
  bool balance = false;
  std::int64_t eval_every = 0;
  std::string log;
  std::string trace;

  std::string save;
  std::int64_t save_every = 0;
  std::int64_t keep = 2;
  bool compress = false;
  std::string resume;
  std::int64_t stop_after = 0;
  /// Seconds from the start of the process.
  double time_limit = 0;
  bool sync_save = false;
  /// What `run` returns if a signal or the time limit stopped the trainer.
  std::int64_t stop_status = 0;
  /// With `recompute`, full or selective: the policy of each `checkpoint` that names none.
  std::string recompute_policy = "full";

  /// Whether a stop signal should wait until the run has written something.
  bool defers_signals() const { return !save.empty() || !trace.empty(); }
  /// `layout.run`, with every rank's random numbers seeded first. If it `defers_signals`, `body`
  /// must use a `Trainer`, or ask `StopSignals::received`.
  int run(const std::function<void(dist::ProcessGroup&)>& body) const;
};

}  // namespace shardgrad::training
