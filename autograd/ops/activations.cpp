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

/// Records an activation as one op, with its gradient written out. Each formula computes two
/// branches and chooses between them. Recorded op by op, it would keep every intermediate tensor,
/// and the branch that is not chosen could put NaN into the gradient.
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

Tensor ops::swiglu(const Tensor& gate, const Tensor& up) {
  constexpr const char* name = "swiglu";
  if (tagged(gate, up))
    return split::elementwise(name, gate, up, [](const Operand& own_gate, const Operand& own_up) {
      return swiglu(own_gate.tensor(), own_up.tensor());
    });
  check_floating(name, gate);
  check_floating(name, up);
  check(gate.shape() == up.shape(), "{}: shapes differ: {} and {}", name, gate.shape(), up.shape());
  PureOp op(name, {gate, up});
  const Array out(gate.shape(), promote_types(gate.dtype(), up.dtype()), gate.device());
  kernels::map(kernels::functor::SwiGlu{}, {array_of(gate), array_of(up)}, out);
  op.save({gate, up});
  return op.finish(wrap(out), [](autograd::Backward& back) {
    // Each gradient may take the memory of an input that nothing reads after it.
    const Array& grad = array_of(back.grad());
    const Array& gates = array_of(back.saved(0));
    const Array& ups = array_of(back.saved(1));
    const auto memory_of = [&](const Array& dead) {
      return dead.dtype() == grad.dtype() ? reuse_or_allocate(dead)
                                          : Array(grad.shape(), grad.dtype(), grad.device());
    };
    if (back.needs_grad(0)) {
      const Array gate_grad = memory_of(ups);
      kernels::map(kernels::functor::SwiGluGateGradient{}, {grad, gates, ups}, gate_grad);
      back.add_grad(0, wrap(gate_grad));
    }
    if (back.needs_grad(1)) {
      const Array up_grad = memory_of(gates);
      kernels::map(kernels::functor::SwiGlu{}, {gates, grad}, up_grad);
      back.add_grad(1, wrap(up_grad));
    }
  });
}

}  // namespace shardgrad
