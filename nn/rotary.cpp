#include "shardgrad/nn/rotary.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/rotary.h"
#include "shardgrad/core/check.h"

namespace shardgrad::nn {

using detail::check;

static double slowed(double speed, const RotaryScaling& scaling) {
  const auto& [factor, low, high, context] = scaling;
  check(factor > 0 && low > 0 && high > low && context > 0,
        "RotaryEmbedding: scaling needs a positive factor and context, and 0 < low_freq_factor < "
        "high_freq_factor; got {}, {}, {} and {}",
        factor, context, low, high);
  const double turns = static_cast<double>(context) * speed / (2 * std::numbers::pi);
  return std::lerp(speed / factor, speed, std::clamp((turns - low) / (high - low), 0.0, 1.0));
}

RotaryEmbedding::RotaryEmbedding(std::int64_t head_size, const RotaryOptions& options)
    : theta_(options.theta) {
  check(head_size > 0 && head_size % 2 == 0,
        "RotaryEmbedding: features turn in pairs, so the head size must be even, got {}",
        head_size);
  check(theta_ > 0, "RotaryEmbedding: theta must be positive, got {}", theta_);
  for (std::int64_t i = 0; i < head_size; i += 2) {
    const double speed = std::pow(theta_, -static_cast<double>(i) / static_cast<double>(head_size));
    speeds_.push_back(options.scaling ? slowed(speed, *options.scaling) : speed);
  }
}

void RotaryEmbedding::extend_tables(std::int64_t positions, const Tensor& x) const {
  // Sixteen bits cannot tell late positions apart.
  const TensorOptions wide{.dtype = std::max(x.dtype(), float32), .device = x.device()};
  if (cosines_.defined() && cosines_.size(0) >= positions && cosines_.dtype() == wide.dtype &&
      cosines_.device() == wide.device)
    return;
  const Tensor angles =
      arange(std::bit_ceil(static_cast<std::uint64_t>(positions)), wide).unsqueeze(1) *
      from_data(speeds_, {-1}, wide);
  cosines_ = cos(angles);
  sines_ = sin(angles);
}

Tensor RotaryEmbedding::forward(const Tensor& x, std::int64_t first) const {
  const Shape shape = x.full_shape();
  check(is_floating_point(x.dtype()) && x.dim() >= 2 && shape[-1] == 2 * std::ssize(speeds_),
        "RotaryEmbedding: expected floating-point [..., positions, {}], got {} {}",
        2 * speeds_.size(), x.dtype(), shape);
  check(first >= 0, "RotaryEmbedding: the first position cannot be negative, got {}", first);
  const std::int64_t end = first + shape[-2];
  extend_tables(end, x);
  return rotary_embedding(x, cosines_.slice(0, first, end), sines_.slice(0, first, end));
}

std::string RotaryEmbedding::extra_repr() const {
  return fmt::format("{}, theta={}", 2 * speeds_.size(), theta_);
}

}  // namespace shardgrad::nn
