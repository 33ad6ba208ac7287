#pragma once

#include <cstdint>
#include <vector>

#include "shardgrad/autograd/tensor.h"

// Indices are integer tensors. One that is negative or too large throws.
namespace shardgrad {

Tensor cat(const std::vector<Tensor>& tensors, std::int64_t dim = 0);
Tensor stack(const std::vector<Tensor>& tensors, std::int64_t dim = 0);

/// The slices of `x` along `dim` that the one-dimensional `index` lists.
Tensor index_select(const Tensor& x, std::int64_t dim, const Tensor& index);
/// The rows of `weight` that `indices` name, shaped [indices..., features].
Tensor embedding(const Tensor& indices, const Tensor& weight);
/// For `dim` 1: result[i][j] = x[i][index[i][j]].
Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index);
/// For `dim` 1: a copy of `x` with source[i][j] added at [i][index[i][j]].
Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source);

}  // namespace shardgrad
