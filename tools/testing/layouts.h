#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "shardgrad/distributed/training/loss.h"
#include "shardgrad/optim/optimizer.h"

// The check behind `check_layouts`.
namespace shardgrad::testing {

struct LayoutOptions {
  std::int64_t steps = 3;
  /// Samples per step. By default all of the data.
  std::optional<std::int64_t> batch;
  /// By default the model's own `tensor_plan()`, `pipeline_plan()` and `sequence_plan()`.
  std::optional<training::ModelPlan> plan;
  /// By default SGD at a rate of 0.1. Adam would hide a gradient that is wrong by a factor.
  std::function<std::unique_ptr<optim::Optimizer>(const std::vector<Tensor>& parameters)> optimizer;
  /// The fraction by which a loss, or the distance that a tensor has moved, may differ. By default
  /// 1e-3, or 0.1 in a 16-bit precision.
  std::optional<double> tolerance;
};

/// One rank's part of a model, and the loss that calls it.
struct Trainee {
  training::DistributedModel model;
  training::LossFunction loss;
};
using TraineeFactory = std::function<Trainee(const training::Layout&, const dist::ProcessGroup&)>;

/// Throws an Error at the first difference from one rank.
void verify_layouts(const TraineeFactory& make, const dist::Dataset& data,
                    const std::vector<training::Layout>& layouts, const LayoutOptions& options);

}  // namespace shardgrad::testing
