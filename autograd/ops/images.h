#pragma once

#include <cstdint>
#include <optional>

#include "shardgrad/autograd/tensor.h"

// Ops that slide a window over images, [batch, channels, height, width] or one without the batch.
// A size, stride, padding or dilation is one number, or `{height, width}`. An input that
// tensor parallelism has split is gathered first.
namespace shardgrad {

/// The options of `conv2d`. A stride, padding or dilation is one number, or `{height, width}`.
struct Conv2dOptions {
  /// The step from one window to the next.
  Dims stride = 1;
  /// How many zeros are added on each side.
  Dims padding = 0;
  /// The step between the pixels that one window reads.
  Dims dilation = 1;
  /// The input and output channels form this many groups, which do not mix.
  std::int64_t groups = 1;
};

/// The options of `max_pool2d`. A stride, padding or dilation is one number, or `{height, width}`.
struct MaxPoolOptions {
  /// The step from one window to the next. By default the kernel's size.
  Dims stride;
  /// How far windows reach beyond each edge; at most half the kernel's size.
  Dims padding = 0;
  /// The step between the pixels that one window reads.
  Dims dilation = 1;
  /// Keeps a last window that hangs over the edge.
  bool ceil_mode = false;
};

/// The options of `avg_pool2d`. A stride or padding is one number, or `{height, width}`.
struct AvgPoolOptions {
  /// The step from one window to the next. By default the kernel's size.
  Dims stride;
  /// How many zeros are added on each side; at most half the kernel's size.
  Dims padding = 0;
  /// Keeps a last window that hangs over the edge.
  bool ceil_mode = false;
  /// Whether the padding's zeros count in the mean.
  bool count_include_pad = true;
  /// If set, each window's sum is divided by this, and not by the number of its elements.
  std::optional<std::int64_t> divisor_override;
};

namespace ops {

/// Convolves `x`, which is [batch, channels, height, width] or lacks the batch. The weight is
/// [output channels, input channels / groups, height, width], and the optional bias has one value
/// for each output channel. Under autocast it takes its operands in 16 bits, as a matrix product
/// does.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv2dOptions& options = {});

/// The largest element of each window. The first of equal maxima gets the gradient.
Tensor max_pool2d(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options = {});
/// The mean of each window over the last two dimensions.
Tensor avg_pool2d(const Tensor& x, const Dims& kernel_size, const AvgPoolOptions& options = {});
/// Means over windows that are chosen to give the last two dimensions `output_size`.
Tensor adaptive_avg_pool2d(const Tensor& x, const Dims& output_size);

}  // namespace ops
using namespace ops;

namespace composite {

/// Convolution as one matrix product, for an input that has a batch and is not split. `ops::conv2d`
/// uses it for what oneDNN and cuDNN cannot do.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv2dOptions& options = {});

}  // namespace composite
}  // namespace shardgrad
