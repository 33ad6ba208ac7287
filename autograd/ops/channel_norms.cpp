#include "shardgrad/autograd/ops/channel_norms.h"

#include "shardgrad/autograd/checkpoint.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/normalization.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split.h"
#include "shardgrad/core/random.h"

namespace shardgrad {

using namespace detail;

namespace {

/// Checks the arguments, and returns the shape of `x` as [batch, channels, positions].
Shape by_channel(const char* op, const Tensor& x, std::initializer_list<Tensor> per_channel) {
  check_floating(op, x);
  check(x.dim() >= 2, "{}: needs [batch, channels, ...], got {}", op, x.shape());
  for (const Tensor& values : per_channel) {
    if (!values.defined()) continue;
    check_floating(op, values);
    check(values.shape() == Shape{x.size(1)},
          "{}: input {} has {} channels, but a weight, bias or statistic has shape {}", op,
          x.shape(), x.size(1), values.shape());
  }
  return {x.size(0), x.size(1), Shape(x.shape().begin() + 2, x.shape().end()).numel()};
}

/// The steps that `batch_norm` takes forward and backward. Vectors have a value for each channel.
struct ChannelSteps {
  Shape shape;  // [batch, channels, positions]
  DType wide;
  Device device;
  RankSum sum_over_ranks;
  bool filler;  // this rank has no samples in this batch, and computes on a dummy one

  Array view(const Tensor& x) const { return kernels::reshape(array_of(x), shape); }
  Tensor vector(const Tensor& values, double absent) const {
    return values.defined() ? wrap(kernels::clone(array_of(values), wide))
                            : full({shape[1]}, absent, {wide, device});
  }
  /// Repeats each channel's value for every position, so that a kernel's inner loop can run over a
  /// whole sample and not over one short row.
  Array spread(const Tensor& values) const {
    return kernels::contiguous(array_of(values).view({shape[1], 1}).expand({shape[1], shape[2]}));
  }
  Tensor sum(const Array& x) const {
    const Array sums({shape[1]}, wide, device);
    kernels::sum_into(x, {sums.view({shape[1], 1})});
    return wrap(sums);
  }
  Tensor over_batch(const Tensor& own_sums) const {
    const Tensor counted = filler ? zeros_like(own_sums) : own_sums;
    return sum_over_ranks ? sum_over_ranks(counted) : counted;
  }
};

void move_towards(const Tensor& running, const Tensor& value, double momentum) {
  running.copy_(running.to(value.dtype()) * (1 - momentum) + value * momentum);
}

void batch_norm_backward(const ChannelSteps& steps, bool training, autograd::Backward& back) {
  const Array& centred = array_of(back.saved(0));
  const Tensor& normaliser = back.saved(1);
  const Tensor& scale = back.saved(2);
  const Array grad = steps.view(back.grad());
  const Array work(steps.shape, steps.wide, steps.device);  // it ends as the gradient of x
  kernels::map(kernels::functor::Mul{}, {grad, centred}, work);
  const Tensor weight_grad = steps.sum(work) * normaliser;
  const Tensor bias_grad = steps.sum(grad);
  if (back.needs_grad(0) && training) {
    // x also moves the mean and the variance, and through them every rank's outputs.
    const Tensor pull = steps.over_batch(stack({bias_grad, weight_grad})) * -scale / back.saved(3);
    kernels::map(kernels::functor::AddProduct{},
                 {steps.spread(pull[0]), centred, steps.spread(pull[1] * normaliser)}, work);
    kernels::map(kernels::functor::AddProduct{}, {work, grad, steps.spread(scale)}, work);
  } else if (back.needs_grad(0)) {
    kernels::map(kernels::functor::Mul{}, {grad, steps.spread(scale)}, work);
  }
  back.add_grad(0, wrap(work.view(back.grad().shape())));
  back.add_grad(1, weight_grad);
  back.add_grad(2, bias_grad);
}

}  // namespace

Tensor ops::group_norm(const Tensor& x, std::int64_t num_groups, const Tensor& weight,
                       const Tensor& bias, double eps) {
  if (is_split(x) || is_split(weight) || is_split(bias))
    return group_norm(make_whole(x), num_groups, make_whole(weight), make_whole(bias), eps);
  const Shape shape = by_channel("group_norm", x, {weight, bias});
  check(num_groups > 0 && shape[1] % num_groups == 0,
        "group_norm: {} groups do not divide the channels of {}", num_groups, x.shape());
  const std::int64_t group = shape[1] / num_groups * shape[2];
  const Tensor groups = x.to(compute_type(x.dtype())).reshape({shape[0], num_groups, group});
  Tensor out = layer_norm(groups, {group}, {}, {}, eps).view(shape);
  if (weight.defined()) out = out * weight.unsqueeze(1);
  if (bias.defined()) out = out + bias.unsqueeze(1);
  return as_result(out.view(x.shape())).to(widened(x));
}

Tensor ops::batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                       const Tensor& weight, const Tensor& bias, bool training, double momentum,
                       double eps, const RankSum& sum_over_ranks) {
  if (is_split(x) || is_split(weight) || is_split(bias)) {
    return batch_norm(make_whole(x), running_mean, running_var, make_whole(weight),
                      make_whole(bias), training, momentum, eps, sum_over_ranks);
  }
  const Shape shape = by_channel("batch_norm", x, {running_mean, running_var, weight, bias});
  check(running_mean.defined() == running_var.defined() && (training || running_mean.defined()),
        "batch_norm: needs both running statistics, or in training neither");
  check(!running_mean.requires_grad() && !running_var.requires_grad(),
        "batch_norm: the running statistics cannot have gradients");
  const std::optional<BatchPosition>& position = Generator::current().batch.position;
  const ChannelSteps steps{shape, compute_type(x.dtype()), x.device(), sum_over_ranks,
                           training && position && position->filler};

  PureOp op("batch_norm", {x, weight, bias, running_mean, running_var});
  const Array values = steps.view(x);
  Tensor mean = steps.vector(running_mean, 0);
  Tensor variance = steps.vector(running_var, 1);
  Tensor count;  // of each channel's values, over all ranks
  bool empty_batch = false;
  if (training) {
    const std::int64_t own = shape[0] * shape[2];
    const Tensor totals = steps.over_batch(stack({steps.sum(values), full_like(mean, own)}));
    // Reading the count waits for a GPU, so it is read only if it could be below 2.
    if ((own <= 1 || steps.filler) && shape[1] > 0) {
      const double all = totals[1][0].item();
      check(all != 1, "batch_norm: training needs more than one value in each channel, got {}",
            x.shape());
      empty_batch = all == 0;
    }
    count = maximum(totals[1], 1);
    mean = totals[0] / count;
  }
  const Array centred(shape, steps.wide, x.device());
  kernels::map(kernels::functor::Sub{}, {values, steps.spread(mean)}, centred);
  if (training) {
    // A second sum over the ranks: E[x²] - E[x]² would cancel when the mean is large.
    const Tensor squares = steps.over_batch(steps.sum(array_of(wrap(centred) * wrap(centred))));
    variance = squares / count;
    if (running_mean.defined() && !empty_batch && !is_recomputing()) {
      move_towards(running_mean, mean, momentum);
      move_towards(running_var, squares / (count - 1), momentum);
    }
  }
  // A dummy sample must get no gradient, and its result must be finite whatever the statistics are.
  const Tensor normaliser =
      steps.filler || empty_batch ? zeros_like(variance) : rsqrt(variance + eps);
  const Tensor scale = normaliser * steps.vector(weight, 1);
  const Array out(x.shape(), x.dtype(), x.device());
  kernels::map(kernels::functor::AddProduct{},
               {steps.spread(steps.vector(bias, 0)), centred, steps.spread(scale)},
               out.view(shape));
  op.save({wrap(centred), normaliser, scale, count});

  return op.finish(wrap(out), [steps, training](autograd::Backward& back) {
    batch_norm_backward(steps, training, back);
  });
}

}  // namespace shardgrad
