#include "shardgrad/autograd/ops/losses.h"

#include <cmath>

#include "shardgrad/autograd/class_losses.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/normalization.h"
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
                    std::int64_t ignored, double smoothing) {
  PureOp op("cross_entropy", {logits, targets});
  const Array rows = as_rows(array_of(logits));
  const Array wanted = kernels::contiguous(index_array("cross_entropy", targets));
  const Array stats({rows.size(0), 2}, compute_type(rows.dtype()), rows.device());
  const Array losses(targets.shape(), stats.dtype(), rows.device());
  kernels::launch(rows.device(),
                  kernels::CrossEntropy{
                      {rows.narrow(1, 0, classes), wanted, stats, ignored, smoothing}, losses});

  op.save({wrap(rows), wrap(wanted), wrap(stats)});
  return op.finish(wrap(losses), [=, shape = logits.shape()](Backward& back) {
    const Array& rows = array_of(back.saved(0));
    // The logits are often a step's largest tensor, so their gradient takes their memory if it can.
    const Array rows_grad = reuse_or_allocate(rows);
    if (!rows_grad.same_view(rows))
      kernels::fill(rows_grad.narrow(1, classes, rows.size(1) - classes), 0);
    kernels::launch(rows.device(), kernels::CrossEntropyBackward{
                                       {rows.narrow(1, 0, classes), array_of(back.saved(1)),
                                        array_of(back.saved(2)), ignored, smoothing},
                                       kernels::contiguous(array_of(back.grad())),
                                       rows_grad.narrow(1, 0, classes)});
    back.add_grad(0, wrap(rows_grad.view(shape)));
  });
}

/// `class_losses` for logits with a tag.
Tensor split_class_losses(const char* op, const Tensor& logits, const Tensor& targets,
                          std::int64_t ignored, double smoothing) {
  if (split::positions_of(logits) != nullptr) {
    const split::Local own(op, {{logits, split::without(logits, logits.dim() - 1, split::mixed)},
                                {targets, split::kept(targets)}});
    return own.result(split_class_losses(op, own[0], own[1], ignored, smoothing));
  }
  if (!split::is_vocabulary(logits, -1)) {
    const Tensor whole = split::untagged(make_whole(logits));
    return class_losses(whole, whole.size(-1), targets, ignored, smoothing);
  }
  const Tensor counted = targets != ignored;
  return where(counted, split::class_losses(op, logits, where(counted, targets, 0), smoothing), 0);
}

/// `share` times `cost`, except that 0 times infinity is 0 and not NaN. So a class that has a logit
/// of -infinity and a target probability of 0 adds no loss.
Tensor share_of(const Tensor& share, const Tensor& cost) {
  return share * masked_fill(cost, (share == 0) & (cost == INFINITY), 0);
}

/// An optional weight in the compute type of the tensor that it weighs; undefined if there is none.
Tensor weight_for(const char* op, const std::optional<Tensor>& weight, const Tensor& x) {
  if (!weight || !weight->defined()) return {};
  check(weight->device() == x.device(), "{}: tensors are on different devices: {} and {}", op,
        x.device(), weight->device());
  return make_whole(*weight).to(compute_type(x.dtype()));
}

/// How much each target counts: its class's weight, or 1 without weights, or 0 if it is ignored.
Tensor target_weights(const char* op, const Tensor& targets, std::int64_t ignored,
                      const Tensor& weights) {
  Tensor counted = targets != ignored;
  if (!weights.defined()) return counted;
  const Tensor picked = gather_for(op, weights, 0, where(counted, targets, 0).flatten());
  return where(counted, picked.view(targets.shape()), 0);
}

Tensor reduce_counted(const char* op, const Tensor& losses, const Tensor& targets,
                      const Tensor& weights, std::int64_t ignored, Reduction reduction,
                      DType dtype) {
  if (reduction != Reduction::mean) return reduce(losses, reduction, dtype);
  return (losses.sum() / total_weight(op, targets, ignored, weights)).to(dtype);
}

/// The dimension that has the classes.
std::int64_t class_dim_of(const char* op, const Tensor& logits) {
  check_floating(op, logits);
  check(logits.dim() >= 1, "{}: the logits need a dimension of classes", op);
  return logits.dim() == 1 ? 0 : 1;
}

void check_class_indices(const char* op, const Tensor& logits, const Tensor& targets) {
  const std::int64_t class_dim = class_dim_of(op, logits);
  Shape expected = split::whole_shape(logits);
  expected.erase(class_dim);
  check(split::whole_shape(targets) == expected,
        "{}: logits {} have their classes in dimension {} and need targets {}, got {}", op,
        logits.shape(), class_dim, expected, targets.shape());
}

}  // namespace

void detail::check_smoothing(const char* op, double smoothing) {
  check(smoothing >= 0 && smoothing <= 1, "{}: label_smoothing must be between 0 and 1, got {}", op,
        smoothing);
}

Tensor detail::class_weights(const char* op, const std::optional<Tensor>& weight, const Tensor& x,
                             std::int64_t classes) {
  Tensor weights = weight_for(op, weight, x);
  if (weights.defined()) {
    check(weights.shape() == Shape{classes}, "{}: {} classes need a weight of shape [{}], got {}",
          op, classes, classes, weights.shape());
  }
  return weights;
}

Tensor detail::total_weight(const char* op, const Tensor& targets, std::int64_t ignored,
                            const Tensor& weights) {
  const Tensor total = target_weights(op, targets, ignored, weights).sum();
  return where(total == 0, 1, total);
}

Tensor detail::weighted_class_losses(const char* op, const Tensor& logits, std::int64_t classes,
                                     const Tensor& targets, const Tensor& weights,
                                     std::int64_t ignored, double smoothing) {
  // The kernel's label smoothing knows no class weights, so with weights it is added below.
  const double even = weights.defined() ? 0 : smoothing;
  Tensor losses = tagged(logits) ? split_class_losses(op, logits, targets, ignored, even)
                                 : class_losses(logits, classes, targets, ignored, even);
  if (!weights.defined()) return losses;
  losses = share_of((1 - smoothing) * target_weights(op, targets, ignored, weights), losses);
  if (smoothing == 0) return losses;
  const Tensor unpadded = tagged(logits) ? logits : logits.slice(-1, 0, classes);
  const Tensor costs = -log_softmax(unpadded.to(weights.dtype()), -1);
  const Tensor spread = share_of(weights * smoothing / classes, costs).sum(-1);
  return losses + where(targets != ignored, spread, 0);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the released signature
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions options) {
  constexpr const char* name = "cross_entropy";
  const std::int64_t class_dim = class_dim_of(name, logits);
  const double smoothing = options.label_smoothing;
  check_smoothing(name, smoothing);
  const Shape whole = split::whole_shape(logits);
  const std::int64_t classes = whole[class_dim];

  if (is_floating_point(targets.dtype())) {
    check(logits.shape() == targets.shape() || whole == split::whole_shape(targets),
          "cross_entropy: targets must be integer classes, or probabilities of shape {}; got {} {}",
          logits.shape(), targets.dtype(), targets.shape());
    const DType dtype = pairwise_type(name, logits, targets);
    Tensor wanted = targets.to(compute_type(dtype)) * (1 - smoothing) +
                    smoothing / static_cast<double>(classes);
    if (Tensor weights = class_weights(name, options.weight, logits, classes); weights.defined()) {
      while (weights.dim() < logits.dim() - class_dim) weights = weights.unsqueeze(-1);
      wanted = wanted * weights;
    }
    const Tensor costs = -log_softmax(logits.to(compute_type(dtype)), class_dim);
    return reduce(share_of(wanted, costs).sum(class_dim), options.reduction, dtype);
  }

  check_class_indices(name, logits, targets);
  Tensor classes_last = logits;
  for (std::int64_t dim = class_dim; dim + 1 < logits.dim(); ++dim)
    classes_last = classes_last.transpose(dim, dim + 1);
  const Tensor wanted = split::untagged(make_whole(targets));
  const Tensor weights = class_weights(name, options.weight, logits, classes);
  const std::int64_t ignored = options.ignore_index;
  return reduce_counted(
      name, weighted_class_losses(name, classes_last, classes, wanted, weights, ignored, smoothing),
      wanted, weights, ignored, options.reduction, widened(logits));
}

Tensor ops::nll_loss(const Tensor& log_probabilities, const Tensor& targets,
                     const NLLLossOptions& options) {
  constexpr const char* name = "nll_loss";
  check_class_indices(name, log_probabilities, targets);
  check(!is_floating_point(targets.dtype()), "nll_loss: targets must be integers, got {}",
        targets.dtype());
  const std::int64_t dim = class_dim_of(name, log_probabilities);
  const Tensor logs = whole_along(log_probabilities, dim);
  const Tensor wanted = make_whole(targets);
  const Tensor counted = wanted != options.ignore_index;
  const Tensor picked =
      gather_for(name, logs, dim, where(counted, wanted, 0).unsqueeze(dim)).squeeze(dim);
  const Tensor weights = class_weights(name, options.weight, logs, logs.size(dim));
  const Tensor counts = target_weights(name, wanted, options.ignore_index, weights);
  const Tensor costs = where(counted, -picked.to(compute_type(logs.dtype())), 0);
  return reduce_counted(name, share_of(counts, costs), wanted, weights, options.ignore_index,
                        options.reduction, widened(logs));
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
  // This form cannot overflow. But autograd would get its gradient wrong at x = 0, where `relu` and
  // `abs` have kinks that cancel, so the gradient is written out.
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

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        const BCEOptions& options) {
  constexpr const char* name = "binary_cross_entropy_with_logits";
  const DType dtype = pairwise_type(name, logits, targets);
  const Tensor x = logits.to(compute_type(dtype));
  const Tensor y = targets.to(compute_type(dtype));
  const auto fitting = [&](const std::optional<Tensor>& given) {
    Tensor weight = weight_for(name, given, x);
    if (weight.defined()) {
      check(broadcasts_to(weight.shape(), split::whole_shape(x)),
            "{}: weight {} does not broadcast to the logits {}", name, weight.shape(), x.shape());
    }
    return weight;
  };
  const auto against = [&](const Tensor& wanted) {
    return binary_cross_entropy_with_logits(x, wanted, Reduction::none);
  };
  const Tensor weight = fitting(options.weight);
  const Tensor pos_weight = fitting(options.pos_weight);
  const Tensor losses = pos_weight.defined() ? share_of(pos_weight * y, against(ones_like(x))) +
                                                   share_of(1 - y, against(zeros_like(x)))
                                             : against(y);
  return reduce(weight.defined() ? share_of(weight, losses) : losses, options.reduction, dtype);
}

}  // namespace shardgrad
