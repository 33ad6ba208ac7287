#pragma once

#include <cstdint>
#include <optional>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

Tensor softmax(const Tensor& x, std::int64_t dim);
Tensor log_softmax(const Tensor& x, std::int64_t dim);

/// What a norm returns under autocast: float32, or the type to which a product would round that.
/// The second saves a pass over memory where only products read the result, as in a pre-norm block.
enum class NormOutput : std::uint8_t { wide, lowered };

/// Normalises over the last dimensions, whose sizes are `normalized_shape`. The optional weight
/// and bias have that shape.
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5, NormOutput output = NormOutput::wide);
/// `eps` defaults to the machine epsilon of float32, or of float64 for that type.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {}, NormOutput output = NormOutput::wide);

}  // namespace shardgrad
