#pragma once

#include <cstdint>

#include "shardgrad/autograd/tensor.h"

// These ops accumulate in float64, so that long rows stay accurate.
namespace shardgrad {
namespace ops {

/// The running sums along `dim`, accumulated in float64. Integers and bools give int64.
Tensor cumsum(const Tensor& x, std::int64_t dim);
/// The product over `dims`, which is a dimension, a list of them, or `{}` for all. Integers and
/// bools give int64.
Tensor prod(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
