#pragma once

#include <functional>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::detail {

/// An update that needs a whole matrix. A rank's part is shaped like `parameter.local()`.
struct MatrixUpdate {
  /// Runs first, once for each parameter.
  std::function<void(const Tensor& parameter)> prepare;
  /// This rank's part of the matrix. It may be asked for more than once.
  std::function<Tensor(const Tensor& parameter)> part;
  /// Computes the result for a whole matrix, in its shape and dtype. It must treat all rows alike,
  /// and all columns, since tensor parallelism may hand them over in another order.
  std::function<Tensor(const Tensor& whole)> transform;
  /// Gets this rank's part of the result.
  std::function<void(const Tensor& parameter, const Tensor& result)> finish;
};

/// A collective that updates the parameters that have a gradient on any rank with a part of them.
/// Each matrix is transformed on one of the ranks that hold it, while the other ranks transform
/// other matrices.
void transform_whole_matrices(const std::vector<Tensor>& parameters, const MatrixUpdate& update);

}  // namespace shardgrad::detail
