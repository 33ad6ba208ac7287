#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shardgrad/core/dtype.h"

namespace shardgrad::kernels::cpu {

enum class Combination : std::uint8_t { sum, mean, min, max };

/// The arithmetic of a reducing collective, on the calling thread: combines equally long `parts`
/// element by element, in their order and in the compute type. `out` may be one of them.
void combine(Combination how, DType dtype, std::span<const std::span<std::byte>> parts,
             std::span<std::byte> out);

}  // namespace shardgrad::kernels::cpu
