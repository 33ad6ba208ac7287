#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "shardgrad/autograd/ops/channel_norms.h"
#include "shardgrad/nn/module.h"

namespace shardgrad::nn {

/// A module whose result for one sample depends on the other samples of the batch, as BatchNorm's
/// does. A data-parallel wrapper connects it to the ranks that hold the rest of the batch.
class CrossSampleModule : public Module {
 public:
  /// Replaces a tensor by its sum over the ranks, which must all give the same label.
  using AllReduce = std::function<void(const Tensor& tensor, const std::string& label)>;
  /// Tells the module how to sum over the ranks. Until then its batch is this rank's samples alone.
  void connect(AllReduce all_reduce) { all_reduce_ = std::move(all_reduce); }

 protected:
  /// Turns a sum over this rank's samples into the sum over the whole batch, differentiably. A rank
  /// without samples runs on a stand-in sample, and adds zero. Every rank must call it.
  Tensor sum_over_batch(const Tensor& own_sum) const;
  /// A function that sums a tensor over the ranks, with no backward. It may outlive the module.
  RankSum sum_over_ranks() const;

 private:
  AllReduce all_reduce_;
};

/// Every `CrossSampleModule` in a model, the model itself included.
std::vector<CrossSampleModule*> cross_sample_modules(Module& model);

}  // namespace shardgrad::nn
