#include "shardgrad/testing/close.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace shardgrad::testing {
namespace {

double default_rtol(DType dtype) {
  if (dtype == float64) return 1e-7;
  if (dtype == float32) return 1.3e-6;
  if (dtype == float16) return 1e-3;
  return dtype == bfloat16 ? 1.6e-2 : 0;
}

double default_atol(DType dtype) {
  if (dtype == float64) return 1e-7;
  return is_floating_point(dtype) ? 1e-5 : 0;
}

/// A double cannot tell large integers apart, and a long double can.
std::vector<long double> elements_of(const Tensor& tensor) {
  const auto widen = [](const auto& values) {
    return std::vector<long double>(values.begin(), values.end());
  };
  return tensor.dtype() == int64 ? widen(tensor.to_vector<std::int64_t>())
                                 : widen(tensor.to_vector<double>());
}

std::string element_as_text(long double value, DType dtype) {
  if (!is_floating_point(dtype)) return std::to_string(static_cast<std::int64_t>(value));
  return dtype == float64 ? fmt::format("{}", static_cast<double>(value))
                          : fmt::format("{}", static_cast<float>(value));
}

Shape index_of(std::int64_t position, const Shape& shape) {
  Shape index = shape;
  for (std::int64_t dim = shape.size() - 1; dim >= 0; --dim) {
    index[dim] = position % shape[dim];
    position /= shape[dim];
  }
  return index;
}

}  // namespace

std::string mismatch(const Tensor& actual, const Tensor& expected, const CloseOptions& options) {
  if (!actual.defined()) return "the tensor is undefined";
  if (!expected.defined()) return "the expected tensor is undefined";
  if (actual.shape() != expected.shape())
    return "shape " + to_string(actual.shape()) + ", expected " + to_string(expected.shape());
  if (options.check_dtype && actual.dtype() != expected.dtype())
    return "dtype " + to_string(actual.dtype()) + ", expected " + to_string(expected.dtype());

  const double rtol =
      options.rtol.value_or(std::max(default_rtol(actual.dtype()), default_rtol(expected.dtype())));
  const double atol =
      options.atol.value_or(std::max(default_atol(actual.dtype()), default_atol(expected.dtype())));
  const std::vector<long double> got = elements_of(actual);
  const std::vector<long double> wanted = elements_of(expected);
  const auto difference = [&](std::int64_t i) { return std::abs(got[i] - wanted[i]); };
  const auto allowed = [&](std::int64_t i) {
    return std::isfinite(wanted[i]) ? atol + rtol * std::abs(wanted[i]) : 0;
  };

  // The worst element is the one whose difference is the largest multiple of what is allowed.
  std::int64_t wrong = 0;
  std::int64_t worst = 0;
  long double worst_excess = 0;
  for (std::int64_t i = 0; i < std::ssize(got); ++i) {
    if (got[i] == wanted[i] || difference(i) <= allowed(i)) continue;
    if (options.equal_nan && std::isnan(got[i]) && std::isnan(wanted[i])) continue;
    const long double excess =
        std::isnan(difference(i))
            ? std::numeric_limits<long double>::infinity()
            : difference(i) / (allowed(i) + std::numeric_limits<double>::min());
    if (wrong++ == 0 || excess > worst_excess) {
      worst = i;
      worst_excess = excess;
    }
  }
  if (wrong == 0) return {};
  return fmt::format(
      "{} of {} elements differ; the worst, at {}, is {}, expected {} (off by {:.3g}, allowed "
      "{:.3g})",
      wrong, got.size(), to_string(index_of(worst, actual.shape())),
      element_as_text(got[worst], actual.dtype()), element_as_text(wanted[worst], expected.dtype()),
      static_cast<double>(difference(worst)), static_cast<double>(allowed(worst)));
}

}  // namespace shardgrad::testing
