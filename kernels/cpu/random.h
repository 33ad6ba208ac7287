#pragma once

#include <cstdint>

#include "shardgrad/core/philox.h"

namespace shardgrad::kernels::cpu {

/// Numbers [key.offset, key.offset + n) of a sequence, as values in [0, 1).
void draw_uniform(detail::RandomKey key, std::int64_t n, float* out);

}  // namespace shardgrad::kernels::cpu
