#pragma once

namespace cuda_sim {

/// A byte that makes a NaN in every floating type, and -1 in every signed integer.
inline constexpr int nan_byte = 0xFF;

}  // namespace cuda_sim
