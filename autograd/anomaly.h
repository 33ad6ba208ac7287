#pragma once

#include <cstdint>

#include "shardgrad/core/array.h"

namespace shardgrad::detail {

/// The worst that an array holds.
enum class Anomaly : std::uint8_t { none, infinity, nan };

Anomaly find_anomaly(const Array& array);
inline const char* describe(Anomaly anomaly) { return anomaly == Anomaly::nan ? "NaN" : "Inf"; }

}  // namespace shardgrad::detail
