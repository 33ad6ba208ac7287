#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "shardgrad/distributed/training/layout.h"

namespace shardgrad::training {

/// The choices of the person who starts a run, which apply to any model. Each field is the flag of
/// the same name, and docs/programs.md explains them. An empty path or a 0 turns its feature off.
struct Settings {
  /// Samples per step, over all ranks and microbatches.
  std::int64_t batch = 32;
  Layout layout;          ///< the ranks, the strategy and the precision
  std::int64_t seed = 0;  ///< of the weights, the order of the data and dropout
  /// Asks for gradient checkpointing. The program passes it to its model, which knows its blocks.
  bool recompute = false;
  std::int64_t workers = 0;     ///< threads per rank that fetch batches ahead
  bool balance = false;         ///< gives faster ranks more of each batch
  std::int64_t eval_every = 0;  ///< the steps between validations
  std::string log;              ///< a file that gets a line of JSON for each step
  std::string trace;            ///< a file that gets a Chrome trace of all ranks

  std::string save;             ///< a folder that gets a checkpoint when the run ends or stops
  std::int64_t save_every = 0;  ///< the steps between further checkpoints
  std::int64_t keep = 2;        ///< how many of this run's checkpoints stay; 0 for all
  bool compress = false;        ///< stores checkpoints losslessly with zstd
  std::string resume;           ///< a folder whose newest whole checkpoint is loaded, if any
  std::int64_t stop_after = 0;  ///< the step after which to stop, without changing the schedule
  /// The trainer saves and stops before the process has run for this many seconds.
  double time_limit = 0;
  /// Waits for each save, instead of writing a copy of the state in the background.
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
