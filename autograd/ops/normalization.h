#pragma once

#include <cstdint>
#include <optional>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

/// exp(x) / sum(exp(x)) along `dim`, computed so that large values do not overflow.
Tensor softmax(const Tensor& x, std::int64_t dim);
/// x - log(sum(exp(x))) along `dim`, which is more accurate than the logarithm of `softmax`.
Tensor log_softmax(const Tensor& x, std::int64_t dim);

/// The dtype that a norm returns under autocast.
enum class NormOutput : std::uint8_t {
  /// float32.
  wide,
  /// The autocast dtype, to which a product would round the result anyway. That saves a pass over
  /// memory where only products read the result, as in a pre-norm block.
  lowered
};

/// `(x - mean) / sqrt(variance + eps) * weight + bias`, over the last dimensions, whose sizes are
/// `normalized_shape`. The optional weight and bias have that shape.
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5, NormOutput output = NormOutput::wide);
/// `x / sqrt(mean(x * x) + eps) * weight`, over the last dimensions as in `layer_norm`. `eps`
/// defaults to the machine epsilon of float32, or of float64 for that type.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {}, NormOutput output = NormOutput::wide);

}  // namespace shardgrad
