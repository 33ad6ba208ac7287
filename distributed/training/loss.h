#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>

#include "shardgrad/distributed/data/loader.h"
#include "shardgrad/distributed/training/model.h"
#include "shardgrad/optim/grad_scaler.h"

// A microbatch gives a mean, and these functions turn it into the mean over all microbatches and
// ranks. They are collectives.
namespace shardgrad::training {

/// A sum, and how many things it counted, such as the tokens that are not masked.
struct Total {
  Tensor sum;
  Operand count;
};

/// A plain scalar is a mean in which every sample counts alike. Anything else needs a `Total`.
using Mean = std::variant<Tensor, Total>;
using Metrics = std::map<std::string, Mean>;

// Both get one microbatch, on the model's device, and call the model themselves.
using LossFunction = std::function<Mean(const dist::Batch&)>;
using MetricsFunction = std::function<Metrics(const dist::Batch&)>;

struct BatchLoss {
  /// Over all that was counted; 0 if nothing was.
  double mean;
  /// Both are of the global batch. For a plain mean they are equal.
  std::int64_t samples;
  double count;
};

/// Replaces the model's gradients with those of the mean loss over the global batch, scaled by
/// `scaler` if there is one.
BatchLoss compute_gradients(const DistributedModel& model, const dist::Batch& batch,
                            const LossFunction& loss, const optim::GradScaler* scaler = nullptr);

/// Means by their names. The loss is "val_loss". One that counted nothing is absent.
using Scores = std::map<std::string, double>;

/// Exact means over batches, in eval mode and without gradients.
class Evaluation {
 public:
  /// Either function may be empty.
  Evaluation(DistributedModel model, LossFunction loss, MetricsFunction metrics = {});

  void add(const dist::Batch& batch);
  Scores scores() const;

 private:
  void add(const std::string& name, const Tensor& sum_and_count);

  DistributedModel model_;
  LossFunction loss_;
  MetricsFunction metrics_;
  StateDict totals_;
};

}  // namespace shardgrad::training
