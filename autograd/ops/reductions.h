#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "shardgrad/autograd/tensor.h"

// `dims` is a dimension, a list of them, or `{}` for all. With `keepdim`, the reduced dimensions
// stay, with size 1. 16-bit types are summed in float32.
namespace shardgrad {

/// The result of `max`, `min`, `topk` and `sort`.
struct ValuesAndIndices {
  Tensor values;   ///< The chosen elements. Gradients flow back through them.
  Tensor indices;  ///< Where they were along the dimension, as int64.

  /// Both fields, for code that visits every tensor in a result.
  auto tensors() { return std::tie(values, indices); }
};

/// The sum over `dims`, which is a dimension, a list of them, or `{}` for all. With `keepdim` those
/// dimensions stay, with size 1. Integers and bools give int64.
Tensor sum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The mean over `dims`. Throws unless `x` is floating-point.
Tensor mean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

/// The options of `var`.
struct VarOptions {
  /// Subtracted from the number of elements in the divisor.
  std::int64_t correction = 1;
  /// Keeps the reduced dimensions, with size 1.
  bool keepdim = false;
};
/// The variance over `dims`. By default it divides by n - 1, for n elements.
Tensor var(const Tensor& x, const Dims& dims = {}, VarOptions options = {});
/// log(sum(exp(x))) over `dims`, computed so that large values do not overflow.
Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The vector p-norm, for p from above 0 to infinity.
Tensor norm(const Tensor& x, double p = 2, const Dims& dims = {}, bool keepdim = false);
/// Whether any element over `dims` is not 0, as a bool tensor.
Tensor any(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// Whether every element over `dims` is not 0, as a bool tensor.
Tensor all(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

/// The largest element over `dims`. Equal maxima share the gradient.
Tensor amax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The smallest element over `dims`. Equal minima share the gradient.
Tensor amin(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// `amax` over all dimensions.
Tensor max(const Tensor& x);
/// `amin` over all dimensions.
Tensor min(const Tensor& x);
/// The maxima along `dim` and their indices. Of equal ones, the first wins and gets the gradient.
ValuesAndIndices max(const Tensor& x, std::int64_t dim, bool keepdim = false);
/// The minima along `dim`, and their indices, chosen as in `max`.
ValuesAndIndices min(const Tensor& x, std::int64_t dim, bool keepdim = false);
/// The int64 index of the first maximum along `dim`, or without `dim` in the flattened tensor.
Tensor argmax(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false);
/// The int64 index of the first minimum along `dim`, or without `dim` in the flattened tensor.
Tensor argmin(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false);
/// The `k` largest elements along `dim`, largest first; or the smallest, smallest first.
ValuesAndIndices topk(const Tensor& x, std::int64_t k, std::int64_t dim = -1, bool largest = true);

namespace ops {

/// Sorts along `dim`. Equal values keep their order, and NaN counts as the largest.
ValuesAndIndices sort(const Tensor& x, std::int64_t dim = -1, bool descending = false);
/// The indices that `sort` gives.
Tensor argsort(const Tensor& x, std::int64_t dim = -1, bool descending = false);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
