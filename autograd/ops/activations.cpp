#include "shardgrad/autograd/ops/activations.h"

#include <functional>

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;

namespace {

struct Formulas {
  std::function<Tensor(const Tensor& x)> value;
  std::function<Tensor(const Tensor& grad, const Tensor& x)> gradient;
};

/// Each formula computes two branches and chooses between them. Recorded op by op, it would keep
/// every intermediate tensor, and the branch that is not chosen could put NaN into the gradient.
Tensor from_formulas(const char* name, DType dtype, const Tensor& x, const Formulas& formulas) {
  check_floating(name, x);
  if (tagged(x)) {
    return split::elementwise(
        name, x, [&](const Tensor& own) { return from_formulas(name, dtype, own, formulas); });
  }
  PureOp op(name, {x});
  op.save({x});
  const DType wide = compute_type(dtype);
  return op.finish(formulas.value(x.to(wide)).to(dtype), [=](autograd::Backward& back) {
    back.add_grad(0, formulas.gradient(back.grad(), back.saved(0).to(wide)));
  });
}

}  // namespace

Tensor ops::softplus(const Tensor& x, double beta, double threshold) {
  const auto value = [=](const Tensor& at) {
    const Tensor z = at * beta;
    return where(z > threshold, at, log1p(exp(z)) / beta);
  };
  const auto gradient = [=](const Tensor& grad, const Tensor& at) {
    const Tensor z = at * beta;
    return where(z > threshold, grad, grad * sigmoid(z));
  };
  return from_formulas("softplus", widened(x), x, {value, gradient});
}

Tensor ops::leaky_relu(const Tensor& x, double negative_slope) {
  const auto leaked = [=](const Tensor& values, const Tensor& at) {
    return where(at > 0, values, values * negative_slope);
  };
  const auto value = [=](const Tensor& at) { return leaked(at, at); };
  return from_formulas("leaky_relu", x.dtype(), x, {value, leaked});
}

Tensor ops::elu(const Tensor& x, double alpha) {
  const auto value = [=](const Tensor& at) { return where(at > 0, at, alpha * expm1(at)); };
  const auto gradient = [=](const Tensor& grad, const Tensor& at) {
    return where(at > 0, grad, grad * (alpha * exp(at)));
  };
  return from_formulas("elu", x.dtype(), x, {value, gradient});
}

}  // namespace shardgrad
