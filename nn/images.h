#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>

#include "shardgrad/autograd/ops/images.h"
#include "shardgrad/nn/cross_sample.h"

// Layers for images. Names, argument orders and default initialisation are PyTorch's.
namespace shardgrad::nn {

class Conv2d : public Module {
 public:
  Conv2d(std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
         const Conv2dOptions& options = {}, bool bias = true);
  Conv2d(std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
         std::integral auto stride, const Dims& padding = 0)
      : Conv2d(in_channels, out_channels, kernel_size, Conv2dOptions{stride, padding}) {}
  Tensor forward(const Tensor& x) const { return conv2d(x, weight, bias, options_); }
  std::string extra_repr() const override;

  Tensor& weight;  ///< [out_channels, in_channels / groups, height, width]
  Tensor& bias;

 private:
  Conv2dOptions options_;
};

struct MaxPool2d : Module {
  explicit MaxPool2d(const Dims& kernel_size, const MaxPoolOptions& options = {})
      : kernel_size(kernel_size), options(options) {}
  MaxPool2d(const Dims& kernel_size, std::integral auto stride, const Dims& padding = 0)
      : MaxPool2d(kernel_size, MaxPoolOptions{stride, padding}) {}
  Tensor forward(const Tensor& x) const { return max_pool2d(x, kernel_size, options); }
  std::string extra_repr() const override {
    return "kernel_size=" + shardgrad::to_string(kernel_size);
  }
  Dims kernel_size;
  MaxPoolOptions options;
};

struct AvgPool2d : Module {
  explicit AvgPool2d(const Dims& kernel_size, const AvgPoolOptions& options = {})
      : kernel_size(kernel_size), options(options) {}
  AvgPool2d(const Dims& kernel_size, std::integral auto stride, const Dims& padding = 0)
      : AvgPool2d(kernel_size, AvgPoolOptions{stride, padding}) {}
  Tensor forward(const Tensor& x) const { return avg_pool2d(x, kernel_size, options); }
  std::string extra_repr() const override {
    return "kernel_size=" + shardgrad::to_string(kernel_size);
  }
  Dims kernel_size;
  AvgPoolOptions options;
};

struct AdaptiveAvgPool2d : Module {
  explicit AdaptiveAvgPool2d(const Dims& output_size) : output_size(output_size) {}
  Tensor forward(const Tensor& x) const { return adaptive_avg_pool2d(x, output_size); }
  std::string extra_repr() const override {
    return "output_size=" + shardgrad::to_string(output_size);
  }
  Dims output_size;
};

class GroupNorm : public Module {
 public:
  GroupNorm(std::int64_t num_groups, std::int64_t num_channels, double eps = 1e-5,
            bool affine = true);
  Tensor forward(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;
  Tensor& bias;

 private:
  std::int64_t groups_;
  std::int64_t channels_;
  double eps_;
};

/// For [batch, channels, ...]. Under DDP and FSDP the statistics are those of all ranks' samples,
/// as with PyTorch's SyncBatchNorm, so in training every rank must call it. Each microbatch has its
/// own. Without a momentum, the running statistics are the plain mean over all batches.
class BatchNorm : public CrossSampleModule {
 public:
  explicit BatchNorm(std::int64_t num_features, double eps = 1e-5,
                     std::optional<double> momentum = 0.1, bool affine = true,
                     bool track_running_stats = true);
  Tensor forward(const Tensor& x) const;
  std::string extra_repr() const override;

  Tensor& weight;
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;
  Tensor& num_batches_tracked;

 private:
  std::int64_t channels_;
  double eps_;
  std::optional<double> momentum_;
};

using BatchNorm1d = BatchNorm;
using BatchNorm2d = BatchNorm;

}  // namespace shardgrad::nn
