#include "shardgrad/autograd/ops/products.h"

#include "shardgrad/autograd/ops/support.h"

namespace shardgrad {

using namespace detail;

namespace {

/// With one matrix on the right, the left side's batch is only more rows.
Array folded(const Array& array, bool batched) {
  if (batched) return array;
  return kernels::reshape(
      array, {Shape(array.shape().begin(), array.shape().end() - 1).numel(), array.size(-1)});
}

void multiply(const Array& a, const Array& b, const kernels::Sink& out, const Array& bias = {}) {
  kernels::launch(a.device(), kernels::Matmul{a, b, out, bias});
}

/// a b + bias, or with `transposed` a bᵀ + bias. Either `b` is a matrix, or both are equal batches.
Tensor product(const char* name, const Tensor& a, const Tensor& b, const Tensor& bias,
               bool transposed) {
  const DType dtype = lowered(a);
  check(dtype == lowered(b), "{}: dtypes differ: {} and {}", name, a.dtype(), b.dtype());
  if (bias.defined()) {
    check(dtype == lowered(bias), "{}: dtypes differ: {} and a bias of {}", name, a.dtype(),
          bias.dtype());
  }
  check(dtype != boolean, "{}: cannot multiply bool tensors", name);
  const bool batched = b.dim() == 3;
  Shape shape = a.shape();
  shape[-1] = b.size(transposed ? -2 : -1);

  autograd::Op op(name, {a, b, bias});
  const Array left = folded(kernels::cast(array_of(a), dtype), batched);
  const Array right = kernels::cast(array_of(b), dtype);
  const Array out(shape, dtype, a.device());
  multiply(left, transposed ? right.transpose(-2, -1) : right, {folded(out, batched)},
           kernels::contiguous(optional_array(bias)));
  // `b` is saved uncast: it is usually a weight, and a copy would outlive the release of a shard.
  op.save({op.needs_grad(1) ? wrap(left) : Tensor(), op.needs_grad(0) ? b : Tensor()});

  return op.finish(wrap(out), [=](autograd::Backward& back) {
    const Array grad = folded(array_of(back.grad()), batched);
    if (back.needs_grad(0)) {
      const Array right = kernels::cast(array_of(back.saved(1)), dtype);
      const kernels::Sink sink = grad_sink(back, 0);
      multiply(grad, transposed ? right : right.transpose(-2, -1),
               {folded(sink.array, batched), sink.accumulate});
    }
    if (back.needs_grad(1)) {
      const Array& left = array_of(back.saved(0));
      multiply((transposed ? grad : left).transpose(-2, -1), transposed ? left : grad,
               grad_sink(back, 1));
    }
    if (back.needs_grad(2)) kernels::sum_into(grad, grad_sink(back, 2));
  });
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  check(a.dim() >= 1 && b.dim() >= 1, "matmul: needs at least one dimension: {} and {}", a.shape(),
        b.shape());
  check(a.size(-1) == b.size(b.dim() == 1 ? 0 : -2), "matmul: inner dimensions differ: {} and {}",
        a.shape(), b.shape());
  if (b.dim() == 1) {
    return as_result(product("matmul", a, b.unsqueeze(1), {}, false).squeeze(-1));
  }
  if (b.dim() == 2) return product("matmul", a, b, {}, false);

  const Tensor left = a.dim() == 1 ? a.unsqueeze(0) : a;
  const auto batch_of = [](const Tensor& x) {
    return Shape(x.shape().begin(), x.shape().end() - 2);
  };
  Shape shape = broadcast_shapes("matmul", batch_of(left), batch_of(b));
  const auto stacked = [batch = shape](const Tensor& x) {
    Shape full = batch;
    full.push_back(x.size(-2));
    full.push_back(x.size(-1));
    return x.expand(full).reshape({batch.numel(), x.size(-2), x.size(-1)});
  };
  if (a.dim() > 1) shape.push_back(a.size(-2));
  shape.push_back(b.size(-1));
  return as_result(product("matmul", stacked(left), stacked(b), {}, false).view(shape));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  check(weight.dim() == 2, "linear: the weight must be a matrix, got {}", weight.shape());
  check(x.dim() >= 1 && x.size(-1) == weight.size(1),
        "linear: input {} does not end in the {} features of weight {}", x.shape(), weight.size(1),
        weight.shape());
  if (bias.defined()) {
    check(bias.shape() == Shape{weight.size(0)}, "linear: bias {} does not fit weight {}",
          bias.shape(), weight.shape());
  }
  return product("linear", x, weight, bias, true);
}

}  // namespace shardgrad
