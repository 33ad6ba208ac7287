#pragma once

#include <cmath>
#include <cstdint>

#include "shardgrad/kernels/kernels.h"

// The arithmetic of `Adam`, written once for every device.
namespace shardgrad::kernels {

/// One tensor's update, in the compute type.
template <class T>
struct AdamStep {
  T penalty;
  T shrink;
  T mean_rate;
  T beta2;
  T square_rate;
  T eps;
  T step_size;
  T square_scale;

  SHARDGRAD_INLINE void operator()(T& value, T grad, T& mean, T& square) const {
    const T old = value;
    const T g = grad + penalty * old;
    const T m = mean + mean_rate * (g - mean);
    const T v = beta2 * square + square_rate * g * g;
    mean = m;
    square = v;
    value = shrink * old - step_size * m / (std::sqrt(v) * square_scale + eps);
  }
};

class AdamSettings {
 public:
  explicit AdamSettings(const Adam& kernel)
      : lr_(kernel.lr),
        beta1_(kernel.beta1),
        beta2_(kernel.beta2),
        eps_(kernel.eps),
        penalty_(kernel.decoupled ? 0 : kernel.weight_decay),
        shrink_(kernel.decoupled ? 1 - kernel.lr * kernel.weight_decay : 1) {}

  /// `step` counts the updates that were not skipped, from 1.
  template <class T>
  SHARDGRAD_INLINE AdamStep<T> at(std::int64_t step) const {
    const auto power = static_cast<double>(step);
    return {.penalty = static_cast<T>(penalty_),
            .shrink = static_cast<T>(shrink_),
            .mean_rate = static_cast<T>(1 - beta1_),
            .beta2 = static_cast<T>(beta2_),
            .square_rate = static_cast<T>(1 - beta2_),
            .eps = static_cast<T>(eps_),
            .step_size = static_cast<T>(lr_ / (1 - std::pow(beta1_, power))),
            .square_scale = static_cast<T>(1 / std::sqrt(1 - std::pow(beta2_, power)))};
  }

 private:
  double lr_;
  double beta1_;
  double beta2_;
  double eps_;
  double penalty_;
  double shrink_;
};

}  // namespace shardgrad::kernels
