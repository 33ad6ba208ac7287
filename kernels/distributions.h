#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "shardgrad/kernels/kernels.h"

// From Philox's words to the numbers of a `Random`, written once so that every device draws alike.
namespace shardgrad::kernels {

struct NormalPair {
  float first;
  float second;
};

/// Box and Muller's transform: each pair of words gives a pair of standard normal numbers.
SHARDGRAD_INLINE NormalPair normal_pair(std::uint32_t first, std::uint32_t second) {
  const float radius = std::sqrt(-2 * std::log(1 - detail::unit_interval(first)));
  const float angle = 2 * std::numbers::pi_v<float> * detail::unit_interval(second);
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

class IntegerDistribution {
 public:
  explicit IntegerDistribution(const Random& kernel)
      : low_(static_cast<std::int64_t>(kernel.a)),
        range_(static_cast<std::uint64_t>(kernel.b - kernel.a)) {}

  SHARDGRAD_INLINE std::int64_t operator()(std::uint32_t word) const {
    return low_ + static_cast<std::int64_t>(word * range_ >> 32U);
  }

 private:
  std::int64_t low_;
  std::uint64_t range_;
};

/// Takes a standard normal number if `normal()`, and otherwise one in [0, 1).
class RealDistribution {
 public:
  explicit RealDistribution(const Random& kernel)
      : kind_(kernel.distribution),
        a_(static_cast<float>(kernel.a)),
        spread_(static_cast<float>(normal() ? kernel.b : kernel.b - kernel.a)) {}

  SHARDGRAD_INLINE bool normal() const { return kind_ == Distribution::normal; }
  SHARDGRAD_INLINE float operator()(float standard) const {
    const float happened = standard < a_ ? 1.0F : 0.0F;
    return kind_ == Distribution::bernoulli ? happened : a_ + spread_ * standard;
  }

 private:
  Distribution kind_;
  float a_;
  float spread_;
};

}  // namespace shardgrad::kernels
