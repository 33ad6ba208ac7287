#pragma once

#include "distributed/models.h"

namespace support {

/// Skips where the machine, real or simulated, has fewer cards.
template <int Cards>
class WithCards : public testing::Test {
 protected:
  void SetUp() override {
    if (sg::cuda::device_count() < Cards) GTEST_SKIP() << "needs " << Cards << " CUDA devices";
  }
};

inline constexpr sg::Device gpu = sg::cuda::device();

}  // namespace support
