#pragma once

#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::detail {

/// Multiplies every gradient by `factor`, a float64 scalar, without reading it on the host.
void scale_gradients(const std::vector<Tensor>& parameters, const Tensor& factor);

}  // namespace shardgrad::detail
