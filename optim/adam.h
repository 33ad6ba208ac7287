#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardgrad/optim/optimizer.h"

namespace shardgrad {
namespace optim {

/// The settings of one group of parameters under `Adam` or `AdamW`, with PyTorch's defaults.
struct AdamOptions {
  /// The learning rate.
  double lr = 1e-3;
  /// How much of the running mean of the gradient, and of its square, is kept at each step.
  std::pair<double, double> betas = {0.9, 0.999};
  /// Added to the root of the mean square, so that the update never divides by zero.
  double eps = 1e-8;
  /// How strongly weights are pulled towards 0. By default 0 for Adam and 0.01 for AdamW.
  std::optional<double> weight_decay;
};

}  // namespace optim

namespace detail {

/// An optimizer that gives some or all of its groups Adam's update.
class WithAdamGroups : public optim::Optimizer {
 protected:
  /// `slots` name the state of the groups that do not use Adam. With `decoupled`, weight decay is
  /// AdamW's.
  WithAdamGroups(std::vector<std::string> slots, bool decoupled)
      : Optimizer(std::move(slots)), decoupled_(decoupled) {}

  bool can_offload() const override { return true; }
  bool decoupled() const { return decoupled_; }
  void add_adam_group(std::vector<Tensor> params, const optim::AdamOptions& options);
  void update_adam_group(const ParamGroup& group, const Tensor& skip);

 private:
  bool decoupled_;
};

}  // namespace detail

namespace optim {

/// Moves each weight by -lr m / (sqrt(v) + eps), where m and v are the bias-corrected running means
/// of its gradient and of the gradient's square. Weight decay is added to the gradient.
class Adam : public detail::WithAdamGroups {
 public:
  explicit Adam(std::vector<Tensor> params, const AdamOptions& options = {})
      : Adam(std::move(params), options, false) {}

  /// Adds parameters with their own options. Nothing is inherited from the first group.
  void add_param_group(std::vector<Tensor> params, const AdamOptions& options);
  /// Updates every parameter that has a gradient. It does not clear the gradients.
  void step() override { update({}); }

 protected:
  Adam(std::vector<Tensor> params, const AdamOptions& options, bool decoupled);

 private:
  void step_unless(const Tensor& skip) override;
  void update(const Tensor& skip);
};

/// Adam whose weight decay bypasses the running means.
/// Each step multiplies the weights by `1 - lr * weight_decay`.
class AdamW : public Adam {
 public:
  explicit AdamW(std::vector<Tensor> params, const AdamOptions& options = {})
      : Adam(std::move(params), options, true) {}
};

}  // namespace optim
}  // namespace shardgrad
