#include "shardgrad/autograd/ops/products.h"

#include "shardgrad/autograd/kept_results.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"
#include "shardgrad/kernels/same_bits.h"

namespace shardgrad {

using namespace detail;

namespace {

/// If the right operand is one matrix, the left one's batch dimensions are folded into its rows.
Array folded(const Array& array, bool batched) {
  if (batched) return array;
  return kernels::reshape(
      array, {Shape(array.shape().begin(), array.shape().end() - 1).numel(), array.size(-1)});
}

/// The gradient before the activation. `saved` is ReLU's result or GELU's argument.
Array through(Activation activation, const Array& grad, const Tensor& saved) {
  using namespace kernels::functor;
  if (activation == Activation::none) return grad;
  Array before = reuse_or_allocate(grad);
  kernels::map(activation == Activation::relu ? Any(Gradient<Relu>{}) : Any(Gradient<GeluTanh>{}),
               {grad, array_of(saved)}, before);
  return before;
}

kernels::Epilogue epilogue(Activation activation) {
  if (activation == Activation::none) return kernels::Epilogue::identity;
  return activation == Activation::relu ? kernels::Epilogue::relu : kernels::Epilogue::gelu_tanh;
}

/// a b, where `b` is a matrix or both are equal batches. With `transposed`, it is
/// activation(a bᵀ + bias).
Tensor product(const char* name, const Tensor& a, const Tensor& b, const Tensor& bias,
               bool transposed, Activation activation = Activation::none) {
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

  PureOp op(name, {a, b, bias});
  const Array left = folded(kernels::cast(array_of(a), dtype), batched);
  const Array right = weight_for_product(b, dtype, op.needs_grad(1));
  const bool keeps_argument = activation == Activation::gelu_tanh &&
                              (op.needs_grad(0) || op.needs_grad(1) || op.needs_grad(2));
  // A selective checkpoint keeps only GELU's argument, and applies GELU again. That can change the
  // last bits, because the fused GELU sees the sums before they are rounded. So when the same bits
  // are asked for, the result is kept too.
  const bool repeats_gelu = keeps_argument && !kernels::same_bits_asked();
  const ResultKeeper keeper(op);
  const Array out =
      repeats_gelu ? Array(shape, dtype, a.device()) : keeper.allocate(shape, dtype, a.device());
  const Array argument = keeps_argument ? keeper.allocate(shape, dtype, a.device()) : Array();
  if (keeper.must_compute()) {
    kernels::launch(
        a.device(),
        kernels::Matmul{.a = left,
                        .b = transposed ? right.transpose(-2, -1) : right,
                        .out = {folded(out, batched)},
                        .bias = kernels::contiguous(optional_array(bias)),
                        .activation = epilogue(activation),
                        .pre_activation = keeps_argument ? folded(argument, batched) : argument});
  } else if (repeats_gelu) {
    kernels::map(kernels::functor::GeluTanh{}, {argument}, out);
  }
  // A sharded weight is saved unconverted, and backward converts it again. A converted copy would
  // stay in memory after FSDP has freed the gathered weight.
  const Array& kept = is_sharded(b) ? array_of(b) : right;
  op.save({op.needs_grad(1) ? wrap(left) : Tensor(), op.needs_grad(0) ? wrap(kept) : Tensor(),
           wrap(activation == Activation::relu ? out : argument)});

  return op.finish(wrap(out), [=](autograd::Backward& back) {
    const Array grad = folded(through(activation, array_of(back.grad()), back.saved(2)), batched);
    if (back.needs_grad(0)) {
      const Array right = kernels::cast(array_of(back.saved(1)), dtype);
      const kernels::Sink sink = grad_sink(back, 0);
      kernels::launch(grad.device(),
                      kernels::Matmul{grad,
                                      transposed ? right : right.transpose(-2, -1),
                                      {folded(sink.array, batched), sink.accumulate}});
    }
    if (back.needs_grad(1)) {
      const Array& left = array_of(back.saved(0));
      kernels::launch(grad.device(),
                      kernels::Matmul{.a = (transposed ? grad : left).transpose(-2, -1),
                                      .b = transposed ? left : grad,
                                      .out = grad_sink(back, 1),
                                      .a_row_sums = grad_sink(back, 2)});
    } else if (back.needs_grad(2)) {
      kernels::sum_into(grad, grad_sink(back, 2));
    }
  });
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  check(a.dim() >= 1 && b.dim() >= 1, "matmul: needs at least one dimension: {} and {}", a.shape(),
        b.shape());
  if (tagged(a, b)) return split::matmul(a, b);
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

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, Activation activation) {
  if (tagged(x, weight, bias)) return split::linear_as_layer(x, weight, bias, activation);
  if (activation == Activation::gelu_tanh) check_floating("linear", x);
  check(weight.dim() == 2, "linear: the weight must be a matrix, got {}", weight.shape());
  check(x.dim() >= 1 && x.size(-1) == weight.size(1),
        "linear: input {} does not end in the {} features of weight {}", x.shape(), weight.size(1),
        weight.shape());
  if (bias.defined()) {
    check(bias.shape() == Shape{weight.size(0)}, "linear: bias {} does not fit weight {}",
          bias.shape(), weight.shape());
  }
  return product("linear", x, weight, bias, true, activation);
}

}  // namespace shardgrad
