#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardgrad/distributed/state/checkpointer.h"
#include "shardgrad/distributed/training/loss.h"
#include "shardgrad/distributed/training/settings.h"
#include "shardgrad/optim/schedule.h"

/// A training loop for any model: its layout over the ranks, the loss, checkpoints and the flags.
namespace shardgrad::training {

/// What one step did. All but `ms` is the same on every rank.
struct StepRecord {
  /// Counted from 1.
  std::int64_t step;
  /// The mean over the global batch, before the update.
  double loss;
  /// The global norm of the gradient, before clipping.
  double grad_norm;
  /// The learning rate that this step used for the optimizer's first group.
  double lr;
  /// The milliseconds that forward, backward and the update took on this rank.
  double ms;
  /// The samples in the global batch.
  std::int64_t samples;
  /// Loss scaling left the weights alone, because a gradient overflowed.
  bool skipped;
};

/// What the progress line counts per second.
struct SpeedUnit {
  std::string name = "samples";  ///< a plural, such as "tokens"
  std::int64_t per_sample = 1;   ///< how many of them one sample has
};

/// What a program trains on, and how. It needs `data`, `loss`, and `steps` or `epochs`.
struct Task {
  /// The training samples. Every rank gives the whole dataset, and fetches only its share.
  dist::Dataset data;
  /// Held-out samples, which are scored at the end and every `Settings::eval_every` steps.
  dist::Dataset validation = {0, dist::Dataset::Fetch()};
  /// The loss of one microbatch, for training and for validation.
  LossFunction loss;
  /// Further means over the validation data, which are logged under their names.
  MetricsFunction metrics;
  /// The length of the run in updates, those before a resume included.
  std::optional<std::int64_t> steps;
  /// The length of the run in passes over `data`. Set either this or `steps`.
  std::optional<std::int64_t> epochs;

  ///@{
  /// Passed to the training data's loader; see `dist::DataLoaderOptions`.
  bool shuffle = true;
  bool endless = false;
  std::vector<double> sample_weights;
  bool padded = false;
  ///@}

  /// The limit of the global gradient norm; 0 for none.
  double clip = 0;
  /// By default the rates stay as the optimizer has them.
  optim::Schedule schedule;
  /// The score that chooses the best checkpoint.
  std::string best_by = "val_loss";
  /// Set it if `best_by` is a score such as accuracy. By default the lowest score is the best.
  bool higher_is_better = false;

  /// Runs on every rank after each update, before the step's checkpoint is saved. If it changes a
  /// learning rate, the rest of the schedule changes by the same factor.
  std::function<void(const StepRecord&)> after_step;
  /// Runs as `after_step` does, after each validation that `Settings::eval_every` asks for.
  std::function<void(std::int64_t step, const Scores&)> after_validation;

  /// The unit of the speed on the progress line.
  SpeedUnit speed_in;

  /// Exports the trained weights, on every rank. It runs after the last checkpoint, and before the
  /// trace and the last validation, which might fail. A run that a signal cut short skips it.
  std::function<void()> write_weights;
  /// Any text that changes when the data does, for a warning on resuming. Without it, up to 256
  /// samples are compared.
  std::string data_id;
  /// The least that one sample keeps for backward, to refuse a batch that cannot fit.
  double activation_bytes = 0;
};

/// The training loop, which is the same for every model and layout. Every rank makes one.
class Trainer {
 public:
  Trainer(const DistributedModel& model, optim::Optimizer& optimizer, const Settings& settings,
          Task task);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// The run's checkpointer. Add your own state to it before `fit`, to have that saved and resumed.
  dist::Checkpointer& checkpoints();
  /// Resumes, trains, saves and validates, as the settings say. Returns the last validation's
  /// scores, or nothing if a signal or the time limit stopped the run. An output that cannot be
  /// written does not throw here: it is reported at once, and makes `run` fail at its end.
  std::optional<Scores> fit();
  /// For a callback on any rank: makes this step the last.
  void stop();
  /// The task's loss and metrics over other data. Each sample counts once.
  Scores evaluate(const dist::Dataset& dataset) const;
  /// Prints a line on rank 0, without spoiling the progress line.
  void say(const std::string& text);

 private:
  class Run;
  std::unique_ptr<Run> run_;
};

}  // namespace shardgrad::training
