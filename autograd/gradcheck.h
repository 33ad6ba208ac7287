#pragma once

#include <functional>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::autograd {

struct GradcheckOptions {
  double eps = 1e-6;
  double atol = 1e-5;
  double rtol = 1e-3;
};

/// Compares backward with central differences, for every element of the result and of each input
/// that needs a gradient, and throws at the first that differs. Those inputs must be float64.
/// Each call of `function` draws the same random numbers.
void gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
               const std::vector<Tensor>& inputs, GradcheckOptions options = {});

}  // namespace shardgrad::autograd
