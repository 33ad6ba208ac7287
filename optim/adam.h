#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardgrad/optim/optimizer.h"

namespace shardgrad {
namespace optim {

struct AdamOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  /// By default 0 for Adam and 0.01 for AdamW.
  std::optional<double> weight_decay;
};

}  // namespace optim

namespace detail {

/// An optimizer that gives some or all of its groups Adam's update.
class WithAdamGroups : public optim::Optimizer {
 protected:
  /// `slots` are for the other groups.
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

/// Weight decay is added to the gradient.
class Adam : public detail::WithAdamGroups {
 public:
  explicit Adam(std::vector<Tensor> params, const AdamOptions& options = {})
      : Adam(std::move(params), options, false) {}

  void add_param_group(std::vector<Tensor> params, const AdamOptions& options);
  void step() override { update({}); }

 protected:
  Adam(std::vector<Tensor> params, const AdamOptions& options, bool decoupled);

 private:
  void step_unless(const Tensor& skip) override;
  void update(const Tensor& skip);
};

/// Weight decay shrinks the weights directly.
class AdamW : public Adam {
 public:
  explicit AdamW(std::vector<Tensor> params, const AdamOptions& options = {})
      : Adam(std::move(params), options, true) {}
};

}  // namespace optim
}  // namespace shardgrad
