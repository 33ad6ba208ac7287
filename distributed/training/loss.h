#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>

#include "shardgrad/distributed/data/loader.h"
#include "shardgrad/distributed/training/model.h"
#include "shardgrad/optim/grad_scaler.h"

// A loss function gives the mean over one microbatch. The functions here turn such means into the
// mean over all microbatches and ranks. They are collectives.
namespace shardgrad::training {

/// A sum, and how many things it counted, such as the tokens that are not masked.
struct Total {
  Tensor sum;     ///< a single number, such as the sum of the tokens' losses
  Operand count;  ///< a number, or a tensor of one element
};

/// What a loss or a metric returns. A scalar tensor is a mean in which every sample counts alike. A
/// mean over anything else, such as tokens, needs a `Total`.
using Mean = std::variant<Tensor, Total>;
/// One microbatch's metrics, by their names.
using Metrics = std::map<std::string, Mean>;

/// Gets one microbatch on the model's device, calls the model, and returns the loss.
using LossFunction = std::function<Mean(const dist::Batch&)>;
/// Gets one microbatch on the model's device, calls the model, and returns the metrics.
using MetricsFunction = std::function<Metrics(const dist::Batch&)>;

/// The loss of one global batch, which is the same on every rank.
struct BatchLoss {
  /// The mean over all that the loss counted; 0 if it counted nothing.
  double mean;
  /// The samples in the global batch.
  std::int64_t samples;
  /// The sum of the counts of the loss's `Total` values. For a plain mean it equals `samples`.
  double count;
};

/// Replaces the model's gradients with those of the mean loss over the global batch, scaled by
/// `scaler` if there is one. It is a collective, and `batch` is this rank's share.
BatchLoss compute_gradients(const DistributedModel& model, const dist::Batch& batch,
                            const LossFunction& loss, const optim::GradScaler* scaler = nullptr);

/// Means by their names. The loss is "val_loss". One that counted nothing is absent.
using Scores = std::map<std::string, double>;

/// Averages a loss and metrics over several batches, in eval mode and without gradients. Each
/// sample or token counts once, whatever the sizes of the batches.
class Evaluation {
 public:
  /// Either function may be empty.
  Evaluation(DistributedModel model, LossFunction loss, MetricsFunction metrics = {});

  /// Runs the functions on this rank's share of a batch, and adds up their results. Every rank
  /// calls it for every batch.
  void add(const dist::Batch& batch);
  /// The means over all batches so far, and over all ranks. It is a collective.
  Scores scores() const;

 private:
  void add(const std::string& name, const Tensor& sum_and_count);

  DistributedModel model_;
  LossFunction loss_;
  MetricsFunction metrics_;
  StateDict totals_;
};

}  // namespace shardgrad::training
