#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "training/layout.h"
#include "training/reporter.h"
#include "training/saving.h"

namespace samples {

/// The flags that every trainer takes.
struct TrainingFlags {
  Layout layout;
  SavingFlags saving;
  std::int64_t batch;
  std::int64_t accumulate = 1;
  std::int64_t seed = 0;
  std::int64_t workers = 0;
  bool recompute = false;
  bool balance = false;
  std::string log;
  std::string trace;

  explicit TrainingFlags(std::int64_t default_batch) : batch(default_batch) {}
  void add_to(CommandLine& flags);
  sg::dist::DataLoaderOptions loader(bool shuffle, bool endless) const;
};

struct TrainingPlan {
  std::int64_t steps;
  /// The limit of the global gradient norm; 0 for none.
  double clip = 0;
  /// What a target is called, for the speed display.
  std::string unit = "tokens";
  /// No shape shows it, so a checkpoint keeps it.
  std::int64_t heads = 0;
  sg::optim::Schedule schedule = [](std::int64_t /*update*/, double lr) { return lr; };
};

/// The training loop and the evaluation, which are the same for every model and layout.
class Trainer {
 public:
  Trainer(DistributedModel model, sg::optim::Optimizer& optimizer, sg::dist::ProcessGroup world,
          TrainingFlags flags, TrainingPlan plan);

  /// Resumes, trains and saves, as the flags say. False if a signal stopped it.
  bool fit(sg::dist::DataLoader& loader);
  /// Exact means over the dataset: each sample counts once.
  Scores evaluate(const sg::dist::Dataset& dataset, bool with_accuracy) const;
  /// Writes the log's last line.
  void finish(const Scores& scores);
  /// Prints on one rank.
  void say(const std::string& text);

 private:
  void resume(sg::dist::Checkpointer& checkpoints);
  /// One update from this rank's share of a global batch. Returns the loss.
  double step(const sg::dist::Batch& batch);
  /// This rank's part of the mean loss over the global batch.
  sg::Tensor compute_gradients(const sg::dist::Batch& batch);
  void save(sg::dist::Checkpointer& checkpoints, const sg::dist::Batch& latest);
  /// The loss and the share of right answers, each times this rank's samples.
  sg::Tensor score(const sg::dist::Batch& batch, bool with_accuracy) const;

  DistributedModel model_;
  sg::optim::Optimizer& optimizer_;
  sg::dist::ProcessGroup world_;
  TrainingFlags flags_;
  TrainingPlan plan_;
  sg::Device device_ = flags_.layout.device_for(world_);
  sg::optim::LRScheduler schedule_{optimizer_, plan_.schedule};
  sg::optim::GradScaler scaler_{{.enabled = flags_.layout.dtype() == sg::float16}};
  std::optional<Reporter> reporter_;  // on rank 0
  std::int64_t step_ = 0;
  bool interrupted_ = false;
};

}  // namespace samples
