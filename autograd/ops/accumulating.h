#pragma once

#include <cstdint>

#include "shardgrad/autograd/tensor.h"

// Both accumulate in float64, so that long rows stay accurate. Integers and bools give int64.
namespace shardgrad {
namespace ops {

/// The running sums along `dim`.
Tensor cumsum(const Tensor& x, std::int64_t dim);
/// `dims` is a dimension, a list of them, or `{}` for all.
Tensor prod(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
