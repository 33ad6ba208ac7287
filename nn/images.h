#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>

#include "shardgrad/autograd/ops/images.h"
#include "shardgrad/nn/cross_sample.h"

// Layers for images. Names, argument orders and default initialisation are PyTorch's.
namespace shardgrad::nn {

/// A convolution with learned filters. Its parameters start uniform within ±1 / sqrt(n), where n is
/// the number of weights in one filter.
class Conv2d : public Module {
 public:
  Conv2d(std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
         const Conv2dOptions& options = {}, bool bias = true);
  Conv2d(std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
         std::integral auto stride, const Dims& padding = 0)
      : Conv2d(in_channels, out_channels, kernel_size, Conv2dOptions{stride, padding}) {}
  /// Maps [batch, in_channels, height, width] to [batch, out_channels, new height, new width].
  Tensor forward(const Tensor& x) const { return conv2d(x, weight, bias, options_); }
  std::string extra_repr() const override;

  Tensor& weight;  ///< [out_channels, in_channels / groups, height, width]
  Tensor& bias;    ///< [out_channels], or undefined if the layer has no bias

 private:
  Conv2dOptions options_;
};

/// Keeps the largest element of each window of an image.
struct MaxPool2d : Module {
  explicit MaxPool2d(const Dims& kernel_size, const MaxPoolOptions& options = {})
      : kernel_size(kernel_size), options(options) {}
  MaxPool2d(const Dims& kernel_size, std::integral auto stride, const Dims& padding = 0)
      : MaxPool2d(kernel_size, MaxPoolOptions{stride, padding}) {}
  /// Pools each channel of `x` [batch, channels, height, width] separately.
  Tensor forward(const Tensor& x) const { return max_pool2d(x, kernel_size, options); }
  std::string extra_repr() const override {
    return "kernel_size=" + shardgrad::to_string(kernel_size);
  }
  Dims kernel_size;        ///< the window's height and width, or one number for both
  MaxPoolOptions options;  ///< by default the windows neither overlap nor leave gaps
};

/// Takes the mean of each window of an image.
struct AvgPool2d : Module {
  explicit AvgPool2d(const Dims& kernel_size, const AvgPoolOptions& options = {})
      : kernel_size(kernel_size), options(options) {}
  AvgPool2d(const Dims& kernel_size, std::integral auto stride, const Dims& padding = 0)
      : AvgPool2d(kernel_size, AvgPoolOptions{stride, padding}) {}
  /// Pools each channel of `x` [batch, channels, height, width] separately.
  Tensor forward(const Tensor& x) const { return avg_pool2d(x, kernel_size, options); }
  std::string extra_repr() const override {
    return "kernel_size=" + shardgrad::to_string(kernel_size);
  }
  Dims kernel_size;        ///< the window's height and width, or one number for both
  AvgPoolOptions options;  ///< by default the windows neither overlap nor leave gaps
};

/// Average pooling whose windows are chosen to give one output size for any input size.
struct AdaptiveAvgPool2d : Module {
  explicit AdaptiveAvgPool2d(const Dims& output_size) : output_size(output_size) {}
  /// Replaces the height and width of `x` [batch, channels, height, width] by `output_size`.
  Tensor forward(const Tensor& x) const { return adaptive_avg_pool2d(x, output_size); }
  std::string extra_repr() const override {
    return "output_size=" + shardgrad::to_string(output_size);
  }
  Dims output_size;  ///< the result's height and width, or one number for both
};

/// Normalises each group of channels of each sample to mean 0 and variance 1, and then scales and
/// shifts each channel. Unlike `BatchNorm`, it does not depend on the other samples.
class GroupNorm : public Module {
 public:
  GroupNorm(std::int64_t num_groups, std::int64_t num_channels, double eps = 1e-5,
            bool affine = true);
  /// `x` is [batch, num_channels, ...], and the result has its shape.
  Tensor forward(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [num_channels], ones at first; undefined without `affine`
  Tensor& bias;    ///< [num_channels], zeros at first; undefined without `affine`

 private:
  std::int64_t groups_;
  std::int64_t channels_;
  double eps_;
};

/// Normalises each channel of [batch, channels, ...] by its mean and variance over the batch. Under
/// DDP and FSDP the statistics are those of all ranks' samples, as with PyTorch's SyncBatchNorm, so
/// in training every rank must call it. Each microbatch has its own statistics. Without a momentum,
/// the running statistics are the plain mean over all batches.
class BatchNorm : public CrossSampleModule {
 public:
  explicit BatchNorm(std::int64_t num_features, double eps = 1e-5,
                     std::optional<double> momentum = 0.1, bool affine = true,
                     bool track_running_stats = true);
  /// In training, uses the batch's statistics and updates the running ones. In evaluation, uses the
  /// running statistics if the layer tracks them.
  Tensor forward(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [num_features], ones at first; undefined without `affine`
  Tensor& bias;    ///< [num_features], zeros at first; undefined without `affine`
  ///@{
  /// The statistics for evaluation, [num_features]; undefined without `track_running_stats`.
  Tensor& running_mean;
  Tensor& running_var;
  ///@}
  /// How many batches have updated the running statistics, as an int64 scalar.
  Tensor& num_batches_tracked;

 private:
  std::int64_t channels_;
  double eps_;
  std::optional<double> momentum_;
};

///@{
/// PyTorch's names for `BatchNorm`, which takes any number of dimensions after the channels.
using BatchNorm1d = BatchNorm;
using BatchNorm2d = BatchNorm;
///@}

}  // namespace shardgrad::nn
