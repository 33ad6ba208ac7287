#pragma once

#include <cstdint>

#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels::cuda {

/// cuDNN's kernels, and cuBLASLt's fast ones, move this many bytes at a time.
inline constexpr std::int64_t access_bytes = 16;

inline bool starts_aligned(const Array& x) {
  return reinterpret_cast<std::uintptr_t>(x.bytes().data()) % access_bytes == 0;
}

}  // namespace shardgrad::kernels::cuda
