#pragma once

#include <cstdint>
#include <optional>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

Tensor softmax(const Tensor& x, std::int64_t dim);
Tensor log_softmax(const Tensor& x, std::int64_t dim);

/// Normalises over the last dimensions, whose sizes are `normalized_shape`. The optional weight
/// and bias have that shape.
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);
/// `eps` defaults to the machine epsilon of float32, or of float64 for that type.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {});

}  // namespace shardgrad
