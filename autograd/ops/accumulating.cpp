#include "shardgrad/autograd/ops/accumulating.h"

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/rearranging.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;

namespace {

DType accumulator_type(const Tensor& x) { return is_floating_point(x.dtype()) ? float64 : int64; }
DType accumulated_type(const Tensor& x) {
  return is_floating_point(x.dtype()) ? widened(x) : int64;
}

/// Brent and Kung's scan, in place. It takes 2n additions in 2 log n elementwise steps, so it needs
/// no kernel of its own on any device.
void add_up_along(const Array& sums, std::int64_t dim) {
  const std::int64_t size = sums.size(dim);
  // From `first` on, every other multiple of `distance` gains the sum that lies that far before it.
  const auto add_earlier = [&](std::int64_t first, std::int64_t distance) {
    if (first >= size) return;
    const std::int64_t count = ceil_div(size - first, 2 * distance);
    const Array later = sums.narrow(dim, first, count, 2 * distance);
    const Array earlier = sums.narrow(dim, first - distance, count, 2 * distance);
    kernels::map(kernels::functor::Add{}, {earlier, later}, later);
  };
  // First the ends of blocks of 2, 4, 8, ... get their block's sum; then the rest is filled in.
  std::int64_t distance = 1;
  for (; distance < size; distance *= 2) add_earlier(2 * distance - 1, distance);
  for (; distance > 0; distance /= 2) add_earlier(3 * distance - 1, distance);
}

/// Multiplies pairs of neighbours until one element is left. Autograd then gives the right gradient
/// even where a factor is 0, which dividing the product by each factor would not.
Tensor multiply_along(Tensor x, std::int64_t dim) {
  x = whole_along(x, dim).transpose(dim, -1);
  while (x.size(-1) != 1) {
    const std::int64_t ones = x.size(-1) == 0 ? 2 : x.size(-1) % 2;
    if (ones > 0) x = pad(x, {0, ones}, "constant", 1);
    x = x.slice(-1, 0, x.size(-1), 2) * x.slice(-1, 1, x.size(-1), 2);
  }
  return x.transpose(dim, -1);
}

}  // namespace

Tensor ops::cumsum(const Tensor& x, std::int64_t dim) {
  dim = wrap_dim_of("cumsum", dim, x);
  if (tagged(x)) {
    const split::Local own("cumsum", {{x, split::kept_except(x, dim, dim + 1, split::mixed)}});
    const Tensor result = own.result(cumsum(own[0], dim));
    return is_split(result) ? result : split_like(result, x);
  }
  const DType dtype = accumulated_type(x);
  PureOp op("cumsum", {x});
  const Array sums = kernels::clone(array_of(x), accumulator_type(x));
  if (x.dim() > 0) add_up_along(sums, dim);
  return op.finish(wrap(kernels::cast(sums, dtype)), [dim](autograd::Backward& back) {
    back.add_grad(0, flip(cumsum(flip(back.grad(), dim), dim), dim));
  });
}

Tensor ops::prod(const Tensor& x, const Dims& dims, bool keepdim) {
  Shape reduced = distinct_dims("prod", dims, x.dim());
  for (std::int64_t dim = 0; dims.empty() && dim < x.dim(); ++dim) reduced.push_back(dim);
  Tensor product = x.to(accumulator_type(x));
  for (const std::int64_t dim : reduced) product = multiply_along(product, dim);
  if (!keepdim) product = product.squeeze(Dims(reduced.begin(), reduced.end()));
  return product.to(accumulated_type(x)).clone();
}

}  // namespace shardgrad
