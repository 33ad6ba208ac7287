#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "shardgrad/autograd/tensor.h"

// Copies of a tensor with its slices in another order or number.
namespace shardgrad {
namespace ops {

/// Reverses the dimensions listed.
Tensor flip(const Tensor& x, const Dims& dims);
/// Tiles `x`, `times[d]` times along dimension d. A longer list adds dimensions in front.
Tensor repeat(const Tensor& x, const Shape& times);
/// `widths` says how much to add before and after the last dimension, then the one before it, and
/// so on; a negative width cuts. `mode` is "constant", "reflect", "replicate" or "circular".
Tensor pad(const Tensor& x, const std::vector<std::int64_t>& widths,
           std::string_view mode = "constant", Scalar value = 0);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
