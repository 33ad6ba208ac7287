// The handout is docs/course/02_autograd.md, and autograd.h says what each function must do.

#include "autograd.h"

Tensors gradients(const Tape& tape, Id loss) {
  // BEGIN SOLUTION
  Tensors grads(tape.steps.size());
  grads[loss] = sg::ones_like(tape[loss]);
  for (Id id = loss + 1; id-- > 0;) {
    const Step& step = tape.steps[id];
    if (!grads[id].defined() || step.inputs.empty()) continue;
    const Tensors parts = step.backward(grads[id]);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      // Several steps may hold the same tensor, so the sum must be a new one.
      Tensor& total = grads[step.inputs[i]];
      total = total.defined() ? total + parts[i] : parts[i];
    }
  }
  return grads;
  // END SOLUTION
}

Tensor unbroadcast(const Tensor& grad, const sg::Shape& shape) {
  // BEGIN SOLUTION
  Tensor sum = grad;
  while (sum.dim() > shape.size()) sum = sum.sum(0);
  for (std::int64_t dim = 0; dim < shape.size(); ++dim)
    if (sum.size(dim) != shape[dim]) sum = sum.sum(dim, /*keepdim=*/true);
  return sum;
  // END SOLUTION
}

Id multiply(Tape& tape, Id a, Id b) {
  // BEGIN SOLUTION
  const auto backward = [x = tape[a], y = tape[b]](const Tensor& grad) {
    return Tensors{unbroadcast(grad * y, x.shape()), unbroadcast(grad * x, y.shape())};
  };
  return tape.record({tape[a] * tape[b], {a, b}, backward});
  // END SOLUTION
}

Id product(Tape& tape, Id a, Id b) {
  // BEGIN SOLUTION
  const auto backward = [x = tape[a], y = tape[b]](const Tensor& grad) {
    return Tensors{unbroadcast(sg::matmul(grad, y.transpose(-2, -1)), x.shape()),
                   unbroadcast(sg::matmul(x.transpose(-2, -1), grad), y.shape())};
  };
  return tape.record({sg::matmul(tape[a], tape[b]), {a, b}, backward});
  // END SOLUTION
}

Tensor own_softplus(const Tensor& x) {
  // BEGIN SOLUTION
  sg::autograd::Op op("own_softplus", {x});
  op.save({x});
  return op.finish(sg::relu(x) + sg::log1p(sg::exp(-sg::abs(x))), [](sg::autograd::Backward& back) {
    back.add_grad(0, back.grad() * sg::sigmoid(back.saved(0)));
  });
  // END SOLUTION
}
