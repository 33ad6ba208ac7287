#pragma once

#include <functional>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::autograd {

/// A derivative passes if it is within `atol + rtol * abs(d)` of the central difference d.
struct GradcheckOptions {
  double eps = 1e-6;   ///< How far each element is moved, up and down.
  double atol = 1e-5;  ///< The absolute tolerance.
  double rtol = 1e-3;  ///< The tolerance relative to the central difference.
};

/// Compares backward with central differences, for every element of the result and of each input
/// that needs a gradient, and throws at the first that differs. Those inputs must be float64.
/// Each call of `function` draws the same random numbers.
void gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
               const std::vector<Tensor>& inputs, GradcheckOptions options = {});

}  // namespace shardgrad::autograd
