#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "shardgrad/optim/optimizer.h"

namespace shardgrad::optim {

struct AdamOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  /// By default 0 for Adam and 0.01 for AdamW.
  std::optional<double> weight_decay;
};

/// Weight decay is added to the gradient.
class Adam : public Optimizer {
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

  bool decoupled_;
};

/// Weight decay shrinks the weights directly.
class AdamW : public Adam {
 public:
  explicit AdamW(std::vector<Tensor> params, const AdamOptions& options = {})
      : Adam(std::move(params), options, true) {}
};

}  // namespace shardgrad::optim
