#include "shardgrad/autograd/ops/images.h"

#include <limits>

#include "shardgrad/autograd/kept_results.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split.h"

namespace shardgrad {

using namespace detail;
using kernels::ConvolutionPass;
using kernels::Slide;
using kernels::Windows;

namespace {

void check_images(const char* op, const Tensor& x) {
  check_floating(op, x);
  check((x.dim() == 3 || x.dim() == 4) && x.size(-2) > 0 && x.size(-1) > 0,
        "{}: needs [batch, channels, height, width] or [channels, height, width], with a height "
        "and width above 0, got {}",
        op, x.shape());
}

/// The height and the width that an option stands for.
Shape pair_of(const char* op, const char* name, const Shape& option, std::int64_t least) {
  constexpr std::int64_t most =  // so that oneDNN and cuDNN can add them in 32 bits
      1 << 24;                   // so that sums of them fit the 32 bits of oneDNN and cuDNN
  const auto fits = [=](std::int64_t value) { return value >= least && value <= most; };
  check((option.size() == 1 || option.size() == 2) && std::ranges::all_of(option, fits),
        "{}: the {} must be one or two numbers from {} to {}, got {}", op, name, least, most,
        option);
  return {option[0], option[-1]};
}

Windows windows_over(const char* op, const Tensor& x, const Shape& kernel_size,
                     const MaxPoolOptions& options) {
  const Shape taps = pair_of(op, "kernel size", kernel_size, 1);
  const Shape stride = pair_of(op, "stride", options.stride, 1);
  const Shape padding = pair_of(op, "padding", options.padding, 0);
  const Shape dilation = pair_of(op, "dilation", options.dilation, 1);
  const auto along = [&](std::int64_t dim) {
    Slide slide{x.size(dim), taps[dim], stride[dim], padding[dim], dilation[dim]};
    const std::int64_t overhang = options.ceil_mode ? slide.stride - 1 : 0;
    const std::int64_t room =
        slide.size + slide.padding + overhang - 1 - slide.position(0, slide.taps - 1);
    check(room >= 0, "{}: a kernel of {} with dilation {} does not fit in input {} with padding {}",
          op, taps, dilation, x.shape(), padding);
    slide.outputs = room / slide.stride + 1;
    // The extra window of `ceil_mode` must start before the image ends.
    if (options.ceil_mode && slide.position(slide.outputs - 1, 0) >= slide.size) --slide.outputs;
    return slide;
  };
  return {along(-2), along(-1)};
}

kernels::ConvolutionProblem convolution_of(const Tensor& x, const Tensor& weight,
                                           const Conv2dOptions& options) {
  return {.dtype = lowered(x),
          .batch = x.size(0),
          .in_channels = x.size(1),
          .out_channels = weight.size(0),
          .groups = options.groups,
          .windows = windows_over("conv2d", x, {weight.size(2), weight.size(3)},
                                  {options.stride, options.padding, options.dilation})};
}

Tensor vendors_convolution(const kernels::ConvolutionProblem& problem, const Tensor& x,
                           const Tensor& weight, const Tensor& bias) {
  const auto operand = [dtype = problem.dtype](const Tensor& tensor) {
    return kernels::contiguous(kernels::cast(optional_array(tensor), dtype));
  };
  PureOp op("conv2d", {x, weight, bias});
  const Array images = operand(x);
  const ResultKeeper keeper(op);
  const Array out = keeper.allocate(problem.out_shape(), problem.dtype, x.device());
  if (keeper.must_compute()) {
    kernels::launch(x.device(), kernels::Convolution{problem, ConvolutionPass::out, images,
                                                     operand(weight), out, operand(bias)});
  }
  // The weight is saved unconverted, and backward converts it again. A converted copy of a sharded
  // weight would stay in memory after FSDP has freed the gathered weight.
  op.save({op.needs_grad(1) ? wrap(images) : Tensor(), op.needs_grad(0) ? weight : Tensor()});

  return op.finish(wrap(out), [=](autograd::Backward& back) {
    const Array grad = operand(back.grad());
    if (back.needs_grad(0)) {
      Array x_grad(problem.x_shape(), problem.dtype, grad.device());
      kernels::launch(grad.device(), kernels::Convolution{problem, ConvolutionPass::x_grad, x_grad,
                                                          operand(back.saved(1)), grad});
      back.add_grad(0, wrap(std::move(x_grad)));
    }
    if (back.needs_grad(1)) {
      Array weight_grad(problem.weight_shape(), problem.dtype, grad.device());
      kernels::launch(grad.device(),
                      kernels::Convolution{problem, ConvolutionPass::weight_grad,
                                           array_of(back.saved(0)), weight_grad, grad});
      back.add_grad(1, wrap(std::move(weight_grad)));
    }
    if (back.needs_grad(2)) {
      const kernels::Sink sink = grad_sink(back, 2);
      kernels::sum_into(grad, {sink.array.view({problem.out_channels, 1, 1}), sink.accumulate});
    }
  });
}

Windows pooling_windows(const char* op, const Tensor& x, const Dims& kernel_size,
                        MaxPoolOptions options) {
  check_images(op, x);
  check(x.size(-2) * x.size(-1) <= std::numeric_limits<std::int32_t>::max(),
        "{}: an image must have fewer than 2^31 pixels, got {}", op, x.shape());
  if (options.stride.empty()) options.stride = kernel_size;
  const Windows windows = windows_over(op, x, kernel_size, options);
  for (const Slide& slide : {windows.rows, windows.columns}) {
    check(slide.padding <= slide.taps / 2,
          "{}: the padding must be at most half the kernel size, got {} and {}", op, slide.padding,
          slide.taps);
  }
  return windows;
}

/// The largest element of each window, or else the sum of its elements in the compute type.
Tensor pool(const char* name, const Tensor& x, const Windows& windows, bool largest) {
  Shape shape = x.shape();
  shape[-2] = windows.rows.outputs;
  shape[-1] = windows.columns.outputs;
  PureOp op(name, {x});
  const Array out(shape, largest ? x.dtype() : compute_type(x.dtype()), x.device());
  const Array places = largest ? as_rows(Array(shape, int32, x.device()), 2) : Array();
  kernels::launch(x.device(),
                  kernels::Pool{windows, as_rows(array_of(x), 2), as_rows(out, 2), places});
  op.save({wrap(places)});
  return op.finish(
      wrap(out), [windows, shape = x.shape(), dtype = x.dtype()](autograd::Backward& back) {
        Array x_grad(shape, dtype, back.grad().device());
        kernels::launch(x_grad.device(),
                        kernels::PoolBackward{windows, as_rows(array_of(back.grad()), 2),
                                              optional_array(back.saved(0)), as_rows(x_grad, 2)});
        back.add_grad(0, wrap(std::move(x_grad)));
      });
}

}  // namespace

Tensor ops::conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                   const Conv2dOptions& options) {
  if (is_split(x) || is_split(weight) || is_split(bias))
    return conv2d(make_whole(x), make_whole(weight), make_whole(bias), options);
  check_images("conv2d", x);
  check(weight.dim() == 4,
        "conv2d: the weight must be [output channels, input channels / groups, height, width], got "
        "{}",
        weight.shape());
  check(options.groups > 0 && weight.size(0) % options.groups == 0,
        "conv2d: {} groups do not divide the output channels of weight {}", options.groups,
        weight.shape());
  check(x.size(-3) % options.groups == 0 && x.size(-3) / options.groups == weight.size(1),
        "conv2d: input {} has {} channels, but weight {} takes {} in each of {} groups", x.shape(),
        x.size(-3), weight.shape(), weight.size(1), options.groups);
  for (const Tensor& other : {weight, bias}) {
    if (!other.defined()) continue;
    check(lowered(x) == lowered(other), "conv2d: dtypes differ: {} and {}", x.dtype(),
          other.dtype());
    check(x.device() == other.device(), "conv2d: tensors are on different devices: {} and {}",
          x.device(), other.device());
  }
  if (bias.defined()) {
    check(bias.shape() == Shape{weight.size(0)}, "conv2d: bias {} does not fit weight {}",
          bias.shape(), weight.shape());
  }
  if (x.dim() == 3) return as_result(conv2d(x.unsqueeze(0), weight, bias, options).squeeze(0));
  const kernels::ConvolutionProblem problem = convolution_of(x, weight, options);
  return kernels::can_convolve(x.device(), problem) ? vendors_convolution(problem, x, weight, bias)
                                                    : composite::conv2d(x, weight, bias, options);
}

Tensor composite::conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                         const Conv2dOptions& options) {
  const auto [dtype, batch, channels, out_channels, groups, windows] =
      convolution_of(x, weight, options);
  const auto& [rows, columns] = windows;
  const auto count = [&](std::int64_t end, const Shape& shape) {
    return arange(end, {.device = x.device()}).view(shape);
  };
  // The number of the pixel under each tap of each window: [batch, rows, columns, taps, taps].
  // Taps in the padding get an extra pixel, of zeros.
  const std::int64_t extra = batch * rows.size * columns.size;
  const Tensor row = count(rows.outputs, {-1, 1, 1, 1}) * rows.stride +
                     count(rows.taps, {-1, 1}) * rows.dilation - rows.padding;
  const Tensor column = count(columns.outputs, {-1, 1, 1}) * columns.stride +
                        count(columns.taps, {-1}) * columns.dilation - columns.padding;
  const Tensor inside = (row >= 0) & (row < rows.size) & (column >= 0) & (column < columns.size);
  const Tensor sample = count(batch, {batch, 1, 1, 1, 1});
  const Tensor places = where(inside, (sample * rows.size + row) * columns.size + column, extra);
  // The pixels are in at least 32 bits, because backward adds up the gradients of overlapping
  // windows in their dtype.
  const Tensor pixels = cat({x.permute({0, 2, 3, 1}).reshape({extra, channels}),
                             zeros({1, channels}, {compute_type(dtype), x.device()})});

  // In each group, a window is a row of the left matrix and a filter is a column of the right.
  const std::int64_t window_count = batch * rows.outputs * columns.outputs;
  const std::int64_t taps = rows.taps * columns.taps;
  const Tensor patches = embedding(places, pixels)
                             .to(dtype)
                             .view({window_count, taps, groups, weight.size(1)})
                             .permute({2, 0, 1, 3});
  const Tensor filters = weight.to(dtype)
                             .reshape({groups, out_channels / groups, weight.size(1), taps})
                             .permute({0, 3, 2, 1});
  const Tensor out =
      matmul(patches.flatten(2), filters.flatten(1, 2))
          .view({groups, batch, rows.outputs, columns.outputs, out_channels / groups})
          .permute({1, 0, 4, 2, 3})
          .flatten(1, 2);
  return bias.defined() ? out + bias.to(dtype).reshape({out_channels, 1, 1}) : out.clone();
}

Tensor ops::max_pool2d(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options) {
  if (is_split(x)) return max_pool2d(make_whole(x), kernel_size, options);
  return pool("max_pool2d", x, pooling_windows("max_pool2d", x, kernel_size, options), true);
}

Tensor ops::avg_pool2d(const Tensor& x, const Dims& kernel_size, const AvgPoolOptions& options) {
  if (is_split(x)) return avg_pool2d(make_whole(x), kernel_size, options);
  const char* name = "avg_pool2d";
  check(options.divisor_override != 0, "avg_pool2d: the divisor cannot be 0");
  Windows windows = pooling_windows(name, x, kernel_size,
                                    {options.stride, options.padding, 1, options.ceil_mode});
  const Tensor sums = pool(name, x, windows, false);
  if (options.divisor_override) return (sums / *options.divisor_override).to(x.dtype());
  // The same windows over an image of ones count their elements.
  for (Slide* slide : {&windows.rows, &windows.columns}) {
    if (options.count_include_pad) slide->size += 2 * std::exchange(slide->padding, 0);
  }
  const Tensor counted = ones({windows.rows.size, windows.columns.size}, {.device = x.device()});
  return (sums / pool(name, counted, windows, false)).to(x.dtype());
}

Tensor ops::adaptive_avg_pool2d(const Tensor& x, const Dims& output_size) {
  if (is_split(x)) return adaptive_avg_pool2d(make_whole(x), output_size);
  check_images("adaptive_avg_pool2d", x);
  const Shape outputs = pair_of("adaptive_avg_pool2d", "output size", output_size, 1);
  // The mean over a rectangle is the mean over its rows of the means over its columns.
  Tensor means = x.to(compute_type(x.dtype()));
  for (const std::int64_t dim : {-1, -2}) {
    const std::int64_t size = x.size(dim);
    std::vector<Tensor> strips;
    for (std::int64_t i = 0; i < outputs[dim]; ++i) {
      const std::int64_t end = ceil_div((i + 1) * size, outputs[dim]);
      strips.push_back(means.slice(dim, i * size / outputs[dim], end).mean(dim, true));
    }
    means = cat(strips, dim);
  }
  return means.to(x.dtype());
}

}  // namespace shardgrad
