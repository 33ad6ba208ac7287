#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "shardgrad/autograd/tensor.h"

// `dims` is a dimension, a list of them, or `{}` for all. 16-bit types are summed in float32.
namespace shardgrad {

struct ValuesAndIndices {
  Tensor values;
  Tensor indices;

  auto tensors() { return std::tie(values, indices); }
};

/// Integers and bools give int64.
Tensor sum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor mean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

struct VarOptions {
  /// Subtracted from the number of elements in the divisor.
  std::int64_t correction = 1;
  bool keepdim = false;
};
Tensor var(const Tensor& x, const Dims& dims = {}, VarOptions options = {});
Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The vector p-norm, for p from above 0 to infinity.
Tensor norm(const Tensor& x, double p = 2, const Dims& dims = {}, bool keepdim = false);
Tensor any(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor all(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

/// Equal extremes share the gradient.
Tensor amax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor amin(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor max(const Tensor& x);
Tensor min(const Tensor& x);
/// The first of equal extremes is chosen, and gets the gradient.
ValuesAndIndices max(const Tensor& x, std::int64_t dim, bool keepdim = false);
ValuesAndIndices min(const Tensor& x, std::int64_t dim, bool keepdim = false);
/// Without `dim`, an index into the flattened tensor.
Tensor argmax(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false);
Tensor argmin(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false);
/// Sorted, best first.
ValuesAndIndices topk(const Tensor& x, std::int64_t k, std::int64_t dim = -1, bool largest = true);

namespace ops {

/// Equal values keep their order, and NaN counts as the largest.
ValuesAndIndices sort(const Tensor& x, std::int64_t dim = -1, bool descending = false);
Tensor argsort(const Tensor& x, std::int64_t dim = -1, bool descending = false);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
