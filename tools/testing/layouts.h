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

/// How `check_layouts` trains, and how close the results must be.
struct LayoutOptions {
  /// How many optimizer steps each layout takes. Every step is compared.
  std::int64_t steps = 3;
  /// Samples per step. By default all of the data.
  std::optional<std::int64_t> batch;
  /// How to split the model. By default its own `tensor_plan()`, `pipeline_plan()` and
  /// `sequence_plan()`.
  std::optional<training::ModelPlan> plan;
  /// Makes the optimizer: by default SGD at a rate of 0.1, because Adam would hide a gradient that
  /// is wrong by a constant factor.
  std::function<std::unique_ptr<optim::Optimizer>(const std::vector<Tensor>& parameters)> optimizer;
  /// The fraction by which a loss, or the distance that a tensor has moved, may differ. By default
  /// 1e-3, or 0.1 in a 16-bit precision.
  std::optional<double> tolerance;
};

/// One rank's part of a model, and the loss that calls it.
struct Trainee {
  training::DistributedModel model;  ///< already split and wrapped as the layout asks
  training::LossFunction loss;       ///< calls `model` on a batch
};
/// Builds the calling rank's `Trainee` for a layout. Every rank calls it, with the group of all.
using TraineeFactory = std::function<Trainee(const training::Layout&, const dist::ProcessGroup&)>;

/// Does the work of `check_layouts`, and throws an Error at the first difference from a run on one
/// rank.
void verify_layouts(const TraineeFactory& make, const dist::Dataset& data,
                    const std::vector<training::Layout>& layouts, const LayoutOptions& options);

}  // namespace shardgrad::testing
