#pragma once

#include <cstdint>
#include <vector>

#include "shardgrad/autograd/tensor.h"

// Indices are integer tensors. One that is negative or too large throws.
namespace shardgrad {

/// Joins tensors along `dim`, the only dimension in which their shapes may differ. Dtypes promote.
Tensor cat(const std::vector<Tensor>& tensors, std::int64_t dim = 0);
/// Joins tensors of one shape along a new dimension, which is `dim` of the result.
Tensor stack(const std::vector<Tensor>& tensors, std::int64_t dim = 0);

/// The slices of `x` along `dim` that the one-dimensional `index` lists.
Tensor index_select(const Tensor& x, std::int64_t dim, const Tensor& index);
/// The rows of `weight` that `indices` name, shaped [indices..., features].
Tensor embedding(const Tensor& indices, const Tensor& weight);
/// Picks an element along `dim` for each index. For `dim` 1, `result[i][j] = x[i][index[i][j]]`.
Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index);
/// A copy of `x` with `source` added at the indices. For `dim` 1, `source[i][j]` is added to
/// `result[i][index[i][j]]`.
Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source);

namespace ops {

/// As `scatter_add`, but it overwrites, with a tensor's elements or with one number. Where indices
/// repeat, the last one wins on every device, and only it gets a gradient.
Tensor scatter(const Tensor& x, std::int64_t dim, const Tensor& index, const Operand& source);
/// int64 zeros of shape [indices..., classes], with a 1 at each index. By default the classes end
/// with the largest index.
Tensor one_hot(const Tensor& indices, std::int64_t num_classes = -1);
/// The indices of the elements that are not 0, one row for each, in row-major order. The shape
/// depends on the values, so it waits for a GPU.
Tensor nonzero(const Tensor& x);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
