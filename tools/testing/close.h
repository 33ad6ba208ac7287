#pragma once

#include <optional>
#include <string>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::testing {

/// An element is close if |actual - expected| <= atol + rtol |expected|.
struct CloseOptions {
  /// Each defaults to what `torch.testing.assert_close` has for the less precise of the dtypes.
  std::optional<double> rtol;
  std::optional<double> atol;
  /// Two results that both went wrong agree on NaN, so by default it matches nothing.
  bool equal_nan = false;
  bool check_dtype = true;
};

/// Empty if the tensors, which may be on any devices, have one shape and close elements. Otherwise
/// it says how many elements differ, and names the worst.
std::string mismatch(const Tensor& actual, const Tensor& expected,
                     const CloseOptions& options = {});

}  // namespace shardgrad::testing
