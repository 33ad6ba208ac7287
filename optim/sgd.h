#pragma once

#include <vector>

#include "shardgrad/optim/optimizer.h"

namespace shardgrad::optim {

/// The settings of one group of parameters under `SGD`, with PyTorch's defaults.
struct SGDOptions {
  double lr = 1e-3;         ///< the learning rate
  double momentum = 0;      ///< how much of the velocity is kept at each step; 0 keeps no state
  double dampening = 0;     ///< after the first step, the velocity gains (1 - dampening) gradient
  double weight_decay = 0;  ///< this times the weight is added to the gradient
  bool nesterov = false;  ///< moves by gradient + momentum * velocity; needs momentum, no dampening
};

/// Stochastic gradient descent: each weight moves by -lr times its gradient. With momentum it moves
/// by -lr times its velocity, which each step sets to momentum * velocity + gradient.
class SGD : public Optimizer {
 public:
  explicit SGD(std::vector<Tensor> params, const SGDOptions& options = {});

  /// Adds parameters with their own options. Nothing is inherited from the first group.
  void add_param_group(std::vector<Tensor> params, const SGDOptions& options);
  /// Updates every parameter that has a gradient. It does not clear the gradients.
  void step() override { update({}); }

 private:
  bool can_offload() const override { return true; }
  void step_unless(const Tensor& skip) override;
  void update(const Tensor& skip);
};

}  // namespace shardgrad::optim
