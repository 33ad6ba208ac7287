#include "shardgrad/nn/images.h"

#include <cmath>

#include "shardgrad/autograd/checkpoint.h"
#include "shardgrad/autograd/ops/channel_norms.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/core/check.h"
#include "shardgrad/nn/init.h"

namespace shardgrad::nn {
namespace {

Shape filters_shape(std::int64_t in_channels, std::int64_t out_channels, const Shape& kernel_size,
                    std::int64_t groups) {
  detail::check(groups > 0 && in_channels % groups == 0 && out_channels % groups == 0,
                "Conv2d: {} groups do not divide {} input and {} output channels", groups,
                in_channels, out_channels);
  detail::check(
      (kernel_size.size() == 1 || kernel_size.size() == 2) && std::ranges::min(kernel_size) > 0,
      "Conv2d: the kernel size must be one or two positive numbers, got {}", kernel_size);
  return {out_channels, in_channels / groups, kernel_size[0], kernel_size[-1]};
}

void check_channels(const char* layer, const Tensor& x, std::int64_t channels) {
  detail::check(x.dim() >= 2 && x.full_shape()[1] == channels, "{}: needs [batch, {}, ...], got {}",
                layer, channels, x.full_shape());
}

}  // namespace

Conv2d::Conv2d(std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
               const Conv2dOptions& options, bool bias)
    : weight(add_parameter("weight",
                           filters_shape(in_channels, out_channels, kernel_size, options.groups))),
      bias(bias ? add_parameter("bias", Shape{out_channels}) : add_parameter("bias", Tensor())),
      options_(options) {
  const std::int64_t fan_in = weight.size(1) * weight.size(2) * weight.size(3);
  const double bound = fan_in > 0 ? 1 / std::sqrt(fan_in) : 0;
  for (const Tensor& parameter : parameters()) init::uniform_(parameter, -bound, bound);
}

std::string Conv2d::extra_repr() const {
  return fmt::format(
      "{}, {}, kernel_size={}, stride={}, padding={}, dilation={}, groups={}, bias={}",
      weight.size(1) * options_.groups, weight.size(0), Shape{weight.size(2), weight.size(3)},
      Shape(options_.stride), Shape(options_.padding), Shape(options_.dilation), options_.groups,
      bias.defined());
}

GroupNorm::GroupNorm(std::int64_t num_groups, std::int64_t num_channels, double eps, bool affine)
    : weight(affine ? add_parameter("weight", Shape{num_channels})
                    : add_parameter("weight", Tensor())),
      bias(affine ? add_parameter("bias", Shape{num_channels}) : add_parameter("bias", Tensor())),
      groups_(num_groups),
      channels_(num_channels),
      eps_(eps) {
  detail::check(num_groups > 0 && num_channels % num_groups == 0,
                "GroupNorm: {} groups do not divide {} channels", num_groups, num_channels);
  if (affine) init::ones_(weight);
}

Tensor GroupNorm::forward(const Tensor& x) const {
  check_channels("GroupNorm", x, channels_);
  return group_norm(x, groups_, weight, bias, eps_);
}

std::string GroupNorm::extra_repr() const {
  return fmt::format("{}, {}, eps={}", groups_, channels_, eps_);
}

BatchNorm::BatchNorm(std::int64_t num_features, double eps, std::optional<double> momentum,
                     bool affine, bool track_running_stats)
    : weight(affine ? add_parameter("weight", Shape{num_features})
                    : add_parameter("weight", Tensor())),
      bias(affine ? add_parameter("bias", Shape{num_features}) : add_parameter("bias", Tensor())),
      running_mean(
          add_buffer("running_mean", track_running_stats ? zeros({num_features}) : Tensor())),
      running_var(add_buffer("running_var", track_running_stats ? ones({num_features}) : Tensor())),
      num_batches_tracked(
          add_buffer("num_batches_tracked", track_running_stats ? tensor(0) : Tensor())),
      channels_(num_features),
      eps_(eps),
      momentum_(momentum) {
  if (affine) init::ones_(weight);
}

Tensor BatchNorm::forward(const Tensor& x) const {
  check_channels("BatchNorm", x, channels_);
  const bool tracks = running_mean.defined();
  const bool updates = tracks && training() && !is_recomputing();
  const double momentum =
      updates && !momentum_ ? 1 / (num_batches_tracked.item() + 1) : momentum_.value_or(0);
  Tensor out = batch_norm(x, running_mean, running_var, weight, bias, training() || !tracks,
                          momentum, eps_, sum_over_ranks());
  if (updates) num_batches_tracked.add_(1);
  return out;
}

std::string BatchNorm::extra_repr() const { return fmt::format("{}, eps={}", channels_, eps_); }

}  // namespace shardgrad::nn
