#include "shardgrad/autograd/ops/normalization.h"

#include <limits>

#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;
using autograd::Backward;

namespace {

Tensor softmax_along(const char* name, const Tensor& x, std::int64_t dim, bool log) {
  check_floating(name, x);
  if (wrap_dim_of(name, dim, x) < x.dim() - 1) {
    return softmax_along(name, x.transpose(dim, -1), -1, log).transpose(dim, -1).clone();
  }
  if (tagged(x))
    return split::normalised(name, {x}, x.dim() - 1, [&](const std::vector<Tensor>& own) {
      return softmax_along(name, own[0], -1, log);
    });
  const Array out(x.shape(), widened(x), x.device());
  PureOp op(name, {x});
  kernels::launch(x.device(), kernels::Softmax{as_rows(array_of(x)), as_rows(out), log});
  op.save({wrap(out)});
  return op.finish(wrap(out), [log](Backward& back) {
    const Array& y = array_of(back.saved(0));
    const Array x_grad(y.shape(), y.dtype(), y.device());
    kernels::launch(y.device(), kernels::SoftmaxBackward{as_rows(array_of(back.grad())), as_rows(y),
                                                         as_rows(x_grad), log});
    back.add_grad(0, wrap(x_grad));
  });
}

Tensor normalise(const char* name, const Tensor& x, const Shape& normalized, const Tensor& weight,
                 const Tensor& bias, double eps, bool centred, NormOutput output) {
  check_floating(name, x);
  const std::int64_t trailing = normalized.size();
  const auto ends_right = [&](const Shape& shape) {
    return Shape(shape.end() - trailing, shape.end()) == normalized;
  };
  check(trailing > 0 && trailing <= x.dim() &&
            (ends_right(x.shape()) || ends_right(split::whole_shape(x))),
        "{}: input {} does not end in {}", name, x.shape(), normalized);
  if (tagged(x, weight, bias)) {
    return split::normalised(
        name, {x, weight, bias}, x.dim() - trailing, [&](const std::vector<Tensor>& own) {
          const Shape sizes(own[0].shape().end() - trailing, own[0].shape().end());
          return normalise(name, own[0], sizes, own[1], own[2], eps, centred, output);
        });
  }
  for (const Tensor& affine : {weight, bias}) {
    if (!affine.defined()) continue;
    check_floating(name, affine);
    check(affine.shape() == normalized, "{}: the weight and bias must have shape {}, got {}", name,
          normalized, affine.shape());
  }
  const Array out(x.shape(), output == NormOutput::wide ? widened(x) : lowered(x), x.device());
  PureOp op(name, {x, weight, bias});
  const Array rows = as_rows(array_of(x), trailing);
  const Array scale = kernels::contiguous(optional_array(weight));
  const Array stats({rows.size(0), 2}, compute_type(x.dtype()), x.device());
  kernels::launch(x.device(), kernels::Norm{rows, scale, kernels::contiguous(optional_array(bias)),
                                            out, stats, eps, centred});
  op.save({wrap(rows), wrap(scale), wrap(stats)});
  return op.finish(wrap(out), [=](Backward& back) {
    kernels::launch(back.grad().device(),
                    kernels::NormBackward{.grad = as_rows(array_of(back.grad()), trailing),
                                          .x = array_of(back.saved(0)),
                                          .weight = optional_array(back.saved(1)),
                                          .stats = array_of(back.saved(2)),
                                          .x_grad = grad_sink(back, 0),
                                          .weight_grad = grad_sink(back, 1),
                                          .bias_grad = grad_sink(back, 2),
                                          .centred = centred});
  });
}

}  // namespace

Tensor softmax(const Tensor& x, std::int64_t dim) {
  return softmax_along("softmax", x, dim, false);
}
Tensor log_softmax(const Tensor& x, std::int64_t dim) {
  return softmax_along("log_softmax", x, dim, true);
}

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                  const Tensor& bias, double eps, NormOutput output) {
  return normalise("layer_norm", x, normalized_shape, weight, bias, eps, true, output);
}

Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                std::optional<double> eps, NormOutput output) {
  const double epsilon = x.dtype() == float64 ? std::numeric_limits<double>::epsilon()
                                              : std::numeric_limits<float>::epsilon();
  return normalise("rms_norm", x, normalized_shape, weight, {}, eps.value_or(epsilon), false,
                   output);
}

}  // namespace shardgrad
