#include "shardgrad/autograd/ops/losses.h"

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/normalization.h"
#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split_layer.h"

namespace shardgrad {

using namespace detail;
using autograd::Backward;
using autograd::Op;

namespace {

Tensor reduce(const Tensor& losses, Reduction reduction, DType dtype) {
  if (reduction == Reduction::none) return losses.to(dtype);
  return (reduction == Reduction::sum ? losses.sum() : losses.mean()).to(dtype);
}

/// The dtype of a loss between two tensors of one shape.
DType pairwise_type(const char* op, const Tensor& input, const Tensor& target) {
  check_floating(op, input);
  check(input.shape() == target.shape(), "{}: shapes differ: {} and {}", op, input.shape(),
        target.shape());
  return promote_types(widened(input), widened(target));
}

/// One loss for each row of `logits`, in the compute type. Columns beyond `classes` are padding,
/// and hold zeros.
Tensor class_losses(const Tensor& logits, std::int64_t classes, const Tensor& targets,
                    CrossEntropyOptions options) {
  Op op("cross_entropy", {logits, targets});
  const Array rows = as_rows(array_of(logits));
  const Array wanted = kernels::contiguous(index_array("cross_entropy", targets));
  const Array stats({rows.size(0), 2}, compute_type(rows.dtype()), rows.device());
  const Array losses(targets.shape(), stats.dtype(), rows.device());
  kernels::launch(rows.device(),
                  kernels::CrossEntropy{{rows.narrow(1, 0, classes), wanted, stats,
                                         options.ignore_index, options.label_smoothing},
                                        losses});

  op.save({wrap(rows), wrap(wanted), wrap(stats)});
  return op.finish(wrap(losses), [options, classes, shape = logits.shape()](Backward& back) {
    const Array& rows = array_of(back.saved(0));
    // Logits are often a step's largest tensor, and dead by now.
    const Array rows_grad = reuse_or_allocate(rows);
    if (!rows_grad.same_view(rows))
      kernels::fill(rows_grad.narrow(1, classes, rows.size(1) - classes), 0);
    kernels::launch(rows.device(),
                    kernels::CrossEntropyBackward{
                        {rows.narrow(1, 0, classes), array_of(back.saved(1)),
                         array_of(back.saved(2)), options.ignore_index, options.label_smoothing},
                        kernels::contiguous(array_of(back.grad())),
                        rows_grad.narrow(1, 0, classes)});
    back.add_grad(0, wrap(rows_grad.view(shape)));
  });
}

Tensor class_loss(const Tensor& logits, std::int64_t classes, const Tensor& targets,
                  CrossEntropyOptions options) {
  const Tensor losses = class_losses(logits, classes, targets, options);
  if (options.reduction != Reduction::mean)
    return reduce(losses, options.reduction, widened(logits));
  return (losses.sum() / maximum((targets != options.ignore_index).sum(), 1)).to(widened(logits));
}

void check_smoothing(const char* op, double smoothing) {
  check(smoothing >= 0 && smoothing <= 1, "{}: label_smoothing must be between 0 and 1, got {}", op,
        smoothing);
}

/// With rows of zeros below, up to a multiple of `unit`.
Tensor padded(const Tensor& x, std::int64_t unit) {
  if (!x.defined() || x.size(0) % unit == 0) return x;
  Shape rest = x.shape();
  rest[0] = unit - x.size(0) % unit;
  return cat({x, zeros(rest, {.dtype = x.dtype(), .device = x.device()})});
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions options) {
  check_floating("cross_entropy", logits);
  check(logits.dim() >= 1, "cross_entropy: the logits need a dimension of classes");
  const double smoothing = options.label_smoothing;
  check_smoothing("cross_entropy", smoothing);
  const std::int64_t class_dim = logits.dim() == 1 ? 0 : 1;

  if (is_floating_point(targets.dtype())) {
    check(logits.shape() == targets.shape(),
          "cross_entropy: targets must be integer classes, or probabilities of shape {}; got {} {}",
          logits.shape(), targets.dtype(), targets.shape());
    const DType dtype = pairwise_type("cross_entropy", logits, targets);
    const Tensor wanted = targets.to(compute_type(dtype)) * (1 - smoothing) +
                          smoothing / static_cast<double>(logits.size(class_dim));
    return reduce(-(wanted * log_softmax(logits.to(compute_type(dtype)), class_dim)).sum(class_dim),
                  options.reduction, dtype);
  }

  Shape expected = logits.shape();
  expected.erase(class_dim);
  check(targets.shape() == expected,
        "cross_entropy: logits {} have their classes in dimension {} and need targets {}, got {}",
        logits.shape(), class_dim, expected, targets.shape());
  Tensor classes_last = logits;
  for (std::int64_t dim = class_dim; dim + 1 < logits.dim(); ++dim)
    classes_last = classes_last.transpose(dim, dim + 1);
  return class_loss(classes_last, logits.size(class_dim), targets, options);
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const Tensor& bias, CrossEntropyOptions options) {
  constexpr const char* name = "linear_cross_entropy";
  check_floating(name, x);
  check_smoothing(name, options.label_smoothing);
  check(x.dim() >= 1 && weight.dim() == 2 && x.size(-1) == weight.size(1) &&
            targets.shape() == Shape(x.shape().begin(), x.shape().end() - 1),
        "{}: expected an input [..., features], a weight [classes, features] and targets [...], "
        "got {}, {} and {}",
        name, x.shape(), weight.shape(), targets.shape());
  if (bias.defined()) {
    check(bias.shape() == Shape{weight.size(0)}, "{}: bias {} does not fit weight {}", name,
          bias.shape(), weight.shape());
  }
  if (const auto* split = SplitLayer::of(weight))
    return split->linear_cross_entropy(x, weight, targets, bias, options);
  // Tensor cores need aligned rows, and padding the weight costs far less than copying the logits.
  const std::int64_t unit = x.device().type == DeviceType::cuda ? 64 : 1;
  return class_loss(linear(x, padded(weight, unit), padded(bias, unit)), weight.size(0), targets,
                    options);
}

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  const DType dtype = pairwise_type("mse_loss", input, target);
  return reduce(pow(input.to(compute_type(dtype)) - target, 2), reduction, dtype);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        Reduction reduction) {
  constexpr const char* name = "binary_cross_entropy_with_logits";
  const DType dtype = pairwise_type(name, logits, targets);
  const Tensor x = logits.to(compute_type(dtype));
  const Tensor y = targets.to(compute_type(dtype));
  // This form cannot overflow. Its kinks at 0 cancel, so the gradient is written out.
  Op op(name, {x, y});
  op.save({x, y});
  const Tensor losses = op.finish(relu(x) - x * y + log1p(exp(-abs(x))), [](Backward& back) {
    if (back.needs_grad(0))
      back.add_grad(0, back.grad() * (sigmoid(back.saved(0)) - back.saved(1)));
    if (back.needs_grad(1)) back.add_grad(1, -back.grad() * back.saved(0));
  });
  return reduce(losses, reduction, dtype);
}

}  // namespace shardgrad
