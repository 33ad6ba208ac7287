#pragma once

#include <optional>
#include <string>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::testing {

/// An element is close if |actual - expected| <= atol + rtol |expected|.
struct CloseOptions {
  /// The relative tolerance. By default `torch.testing.assert_close`'s for the less precise dtype.
  std::optional<double> rtol;
  /// The absolute tolerance, whose default is chosen in the same way.
  std::optional<double> atol;
  /// Whether NaN matches NaN. By default it does not, or two broken results would agree.
  bool equal_nan = false;
  /// Whether different dtypes are a mismatch, even with close values.
  bool check_dtype = true;
};

/// Empty if the tensors, which may be on any devices, have one shape and close elements. Otherwise
/// it says how many elements differ, and names the worst.
std::string mismatch(const Tensor& actual, const Tensor& expected,
                     const CloseOptions& options = {});

}  // namespace shardgrad::testing
