#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shardgrad/core/dtype.h"

namespace shardgrad::kernels::cpu {

enum class Combination : std::uint8_t { sum, min, max };

/// Folds equally long runs of elements in their order and in the compute type, and divides the
/// result. It stays on the calling thread, and `out` may be one of the parts.
void combine(Combination how, DType dtype, std::span<const std::span<std::byte>> parts,
             std::span<std::byte> out, int divisor);

}  // namespace shardgrad::kernels::cpu
