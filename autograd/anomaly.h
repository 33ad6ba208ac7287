#pragma once

#include <cstdint>

#include "shardgrad/core/array.h"

namespace shardgrad::detail {

/// The worst kind of value in an array. NaN counts as worse than infinity.
enum class Anomaly : std::uint8_t { none, infinity, nan };

Anomaly find_anomaly(const Array& array);
inline const char* describe(Anomaly anomaly) { return anomaly == Anomaly::nan ? "NaN" : "Inf"; }

}  // namespace shardgrad::detail
