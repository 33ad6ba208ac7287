#include "shardgrad/autograd/ops/losses.h"

#include <cmath>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/normalization.h"
#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;
using autograd::Backward;

namespace {

Tensor reduce(const Tensor& losses, Reduction reduction, DType dtype) {
  if (reduction == Reduction::none) return losses.to(dtype);
  return (reduction == Reduction::sum ? losses.sum() : losses.mean()).to(dtype);
}

/// The dtype of a loss between two tensors of one shape.
DType pairwise_type(const char* op, const Tensor& input, const Tensor& target) {
  check_floating(op, input);
  check(input.shape() == target.shape() || split::whole_shape(input) == split::whole_shape(target),
        "{}: shapes differ: {} and {}", op, input.shape(), target.shape());
  return promote_types(widened(input), widened(target));
}

/// One loss for each row of `logits`, in the compute type. Columns beyond `classes` are padding,
/// and hold zeros.
Tensor class_losses(const Tensor& logits, std::int64_t classes, const Tensor& targets,
                    CrossEntropyOptions options) {
  PureOp op("cross_entropy", {logits, targets});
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

/// The same where a tensor has a tag.
Tensor split_class_losses(const char* op, const Tensor& logits, const Tensor& targets,
                          CrossEntropyOptions options) {
  if (!split::is_along(logits, -1) || !split::of(logits)->cut.in_rank_order()) {
    const Tensor whole = split::untagged(make_whole(logits));
    return class_losses(whole, whole.size(-1), targets, options);
  }
  const Tensor counted = targets != options.ignore_index;
  return where(counted,
               split::class_losses(op, logits, where(counted, targets, 0), options.label_smoothing),
               0);
}

Tensor class_loss(const char* op, const Tensor& logits, std::int64_t classes, Tensor targets,
                  CrossEntropyOptions options) {
  targets = split::untagged(make_whole(targets));
  const Tensor losses = tagged(logits) ? split_class_losses(op, logits, targets, options)
                                       : class_losses(logits, classes, targets, options);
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
  const Shape whole = split::whole_shape(logits);

  if (is_floating_point(targets.dtype())) {
    check(logits.shape() == targets.shape() || whole == split::whole_shape(targets),
          "cross_entropy: targets must be integer classes, or probabilities of shape {}; got {} {}",
          logits.shape(), targets.dtype(), targets.shape());
    const DType dtype = pairwise_type("cross_entropy", logits, targets);
    const Tensor wanted = targets.to(compute_type(dtype)) * (1 - smoothing) +
                          smoothing / static_cast<double>(whole[class_dim]);
    const Tensor logs = log_softmax(logits.to(compute_type(dtype)), class_dim);
    // A class that is ruled out and not wanted costs nothing, where 0 times infinity would be NaN.
    const Tensor costs = -masked_fill(logs, (wanted == 0) & (logs == -INFINITY), 0);
    return reduce((wanted * costs).sum(class_dim), options.reduction, dtype);
  }

  Shape expected = whole;
  expected.erase(class_dim);
  check(split::whole_shape(targets) == expected,
        "cross_entropy: logits {} have their classes in dimension {} and need targets {}, got {}",
        logits.shape(), class_dim, expected, targets.shape());
  Tensor classes_last = logits;
  for (std::int64_t dim = class_dim; dim + 1 < logits.dim(); ++dim)
    classes_last = classes_last.transpose(dim, dim + 1);
  return class_loss("cross_entropy", classes_last, logits.size(class_dim), targets, options);
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const Tensor& bias, CrossEntropyOptions options) {
  constexpr const char* name = "linear_cross_entropy";
  check_floating(name, x);
  check_smoothing(name, options.label_smoothing);
  if (tagged(x, weight, targets, bias)) {
    const Tensor logits = split::linear(x, weight, bias, Activation::none);
    const Shape whole = split::whole_shape(logits);
    check(split::whole_shape(targets) == Shape(whole.begin(), whole.end() - 1),
          "{}: targets {} do not fit logits {}", name, split::whole_shape(targets), whole);
    return class_loss(name, logits, whole[-1], targets, options);
  }
  check(x.dim() >= 1 && weight.dim() == 2 && x.size(-1) == weight.size(1) &&
            targets.shape() == Shape(x.shape().begin(), x.shape().end() - 1),
        "{}: expected an input [..., features], a weight [classes, features] and targets [...], "
        "got {}, {} and {}",
        name, x.shape(), weight.shape(), targets.shape());
  if (bias.defined()) {
    check(bias.shape() == Shape{weight.size(0)}, "{}: bias {} does not fit weight {}", name,
          bias.shape(), weight.shape());
  }
  // Tensor cores need aligned rows, and padding the weight costs far less than copying the logits.
  const std::int64_t unit = x.device().type == DeviceType::cuda ? 64 : 1;
  return class_loss(name, linear(x, padded(weight, unit), padded(bias, unit)), weight.size(0),
                    targets, options);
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
  autograd::Op op(name, {x, y});
  op.save({x, y});
  const Tensor of_infinite = where(y == (x > 0), 0, abs(x));
  Tensor values = where(abs(x) == INFINITY, of_infinite, relu(x) - x * y + log1p(exp(-abs(x))));
  const Tensor losses = op.finish(std::move(values), [](Backward& back) {
    if (back.needs_grad(0))
      back.add_grad(0, back.grad() * (sigmoid(back.saved(0)) - back.saved(1)));
    if (back.needs_grad(1)) back.add_grad(1, -back.grad() * back.saved(0));
  });
  return reduce(losses, reduction, dtype);
}

}  // namespace shardgrad
