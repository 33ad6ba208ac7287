#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "training/layout.h"
#include "training/reporter.h"

namespace samples {

/// The flags that every trainer takes.
struct TrainingFlags {
  Layout layout;
  std::int64_t batch;
  std::int64_t accumulate = 1;
  std::int64_t seed = 0;
  bool recompute = false;
  std::string log;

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
};

/// The training step and the evaluation, which are the same for every model and layout.
/// A model gives logits for `model(inputs)`, and its mean loss for `model(inputs, targets)`.
class Trainer {
 public:
  template <class Model>
  Trainer(const sg::dist::Parallel<Model>& model, sg::optim::Optimizer& optimizer,
          sg::dist::ProcessGroup world, const TrainingFlags& flags, const TrainingPlan& plan)
      : model_(*model),
        logits_(model),
        optimizer_(optimizer),
        world_(std::move(world)),
        flags_(flags),
        plan_(plan),
        scaler_({.enabled = flags.layout.dtype() == sg::float16}) {
    loss_ = model;
    backward_ = [model](const sg::Tensor& loss, bool last) {
      const auto accumulating = model.no_sync(!last);
      loss.backward();
    };
    start();
  }

  /// One update from this rank's share of a global batch.
  void step(const sg::dist::Batch& batch);
  bool done() const { return step_ >= plan_.steps; }

  /// Exact means over the dataset: each sample counts once, on one rank.
  Scores evaluate(const sg::dist::Dataset& dataset, bool with_accuracy);
  /// Writes the log's last line.
  void finish(const Scores& scores);
  /// Prints on one rank.
  void say(const std::string& text);

 private:
  void start();

  sg::nn::Module& model_;
  std::function<sg::Tensor(const sg::Tensor&)> logits_;
  std::function<sg::Tensor(const sg::Tensor&, const sg::Tensor&)> loss_;
  std::function<void(const sg::Tensor&, bool)> backward_;
  sg::optim::Optimizer& optimizer_;
  sg::dist::ProcessGroup world_;
  TrainingFlags flags_;
  TrainingPlan plan_;
  sg::Device device_ = flags_.layout.device_for(world_);
  sg::optim::GradScaler scaler_;
  std::optional<Reporter> reporter_;  // on rank 0
  std::int64_t step_ = 0;
};

}  // namespace samples
