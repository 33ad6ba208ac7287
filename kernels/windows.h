#pragma once

#include <compare>
#include <cstdint>

#include "shardgrad/core/dtype.h"
#include "shardgrad/core/portable.h"
#include "shardgrad/core/shape.h"

// The geometry that convolution and pooling share.
namespace shardgrad::kernels {

/// How a window slides along one dimension of an image. A tap is one position within the window.
struct Slide {
  std::int64_t size;  // of the image
  std::int64_t taps;
  std::int64_t stride;
  std::int64_t padding;
  std::int64_t dilation;
  std::int64_t outputs;  // the number of windows

  /// Where a tap of a window lies in the image. Outside [0, size) it lies in the padding.
  SHARDGRAD_INLINE std::int64_t position(std::int64_t output, std::int64_t tap) const {
    return output * stride + tap * dilation - padding;
  }
  auto operator<=>(const Slide&) const = default;
};

struct Windows {
  Slide rows;
  Slide columns;

  auto operator<=>(const Windows&) const = default;
};

/// One step of max pooling: keeps `value` if it beats `best`. A place of -1 means no element. The
/// earlier element wins a tie, and NaN beats every number.
template <class T>
SHARDGRAD_INLINE void keep_largest(T value, std::int32_t place, T& best, std::int32_t& best_place) {
  const T old = best;
  const std::int32_t old_place = best_place;
  // NOLINTNEXTLINE(readability-implicit-bool-conversion): && and || would branch, and not vectorise
  const bool wins = (place >= 0) & ((value > old) | (value != value) | (old_place < 0));
  best = wins ? value : old;
  best_place = wins ? place : old_place;
}

/// All that a vendor's plan for a convolution depends on.
struct ConvolutionProblem {
  DType dtype;
  std::int64_t batch;
  std::int64_t in_channels;
  std::int64_t out_channels;
  std::int64_t groups;
  Windows windows;

  Shape x_shape() const { return {batch, in_channels, windows.rows.size, windows.columns.size}; }
  Shape weight_shape() const {
    return {out_channels, in_channels / groups, windows.rows.taps, windows.columns.taps};
  }
  Shape out_shape() const {
    return {batch, out_channels, windows.rows.outputs, windows.columns.outputs};
  }
  auto operator<=>(const ConvolutionProblem&) const = default;
};

/// Which of a convolution's three arrays is computed from the other two.
enum class ConvolutionPass : std::uint8_t { out, x_grad, weight_grad };

}  // namespace shardgrad::kernels
