#pragma once

#include <vector>

#include "shardgrad/optim/optimizer.h"

namespace shardgrad::optim {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class SGD : public Optimizer {
 public:
  explicit SGD(std::vector<Tensor> params, const SGDOptions& options = {});

  void add_param_group(std::vector<Tensor> params, const SGDOptions& options);
  void step() override { update({}); }

 private:
  bool can_offload() const override { return true; }
  void step_unless(const Tensor& skip) override;
  void update(const Tensor& skip);
};

}  // namespace shardgrad::optim
