#pragma once

#include <cstdint>
#include <optional>

#include "shardgrad/autograd/tensor.h"

// Ops that slide a window over images, [batch, channels, height, width] or one without the batch.
// A size, stride, padding or dilation is one number, or `{height, width}`. An input that
// tensor parallelism has split is gathered first.
namespace shardgrad {

struct Conv2dOptions {
  Dims stride = 1;
  /// Zeros, on both sides.
  Dims padding = 0;
  Dims dilation = 1;
  /// The input and output channels form this many groups, which do not mix.
  std::int64_t groups = 1;
};

struct MaxPoolOptions {
  /// By default the kernel's size.
  Dims stride;
  Dims padding = 0;
  Dims dilation = 1;
  /// Keeps a last window that hangs over the edge.
  bool ceil_mode = false;
};

struct AvgPoolOptions {
  Dims stride;
  Dims padding = 0;
  bool ceil_mode = false;
  /// Whether the padding's zeros count in the mean.
  bool count_include_pad = true;
  std::optional<std::int64_t> divisor_override;
};

namespace ops {

/// The weight is [output channels, input channels / groups, height, width], and the optional bias
/// has one value for each output channel. Under autocast it is lowered like a matrix product.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv2dOptions& options = {});

/// The first of equal maxima gets the gradient.
Tensor max_pool2d(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options = {});
Tensor avg_pool2d(const Tensor& x, const Dims& kernel_size, const AvgPoolOptions& options = {});
/// Means over windows that are chosen to give this size.
Tensor adaptive_avg_pool2d(const Tensor& x, const Dims& output_size);

}  // namespace ops
using namespace ops;

namespace composite {

/// For a batch that is not split, as one matrix product. `conv2d` uses it for what oneDNN and cuDNN
/// cannot do.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv2dOptions& options = {});

}  // namespace composite
}  // namespace shardgrad
