#pragma once

#include <cstdint>

#include "shardgrad/core/portable.h"

namespace shardgrad::detail {

/// Names an endless sequence of random numbers, and where in it an array's first element lies.
struct RandomKey {
  std::uint64_t key = 0;
  std::int64_t offset = 0;
  /// If not 0, the array holds this many padded samples. Their numbers start `sample_spacing` apart
  /// in the sequence, so that the amount of padding does not shift a later sample's numbers.
  std::int64_t padded_samples = 0;

  static constexpr std::int64_t sample_spacing = std::int64_t{1} << 46;
};

struct RandomBlock {
  std::uint32_t word[4];  // NOLINT(*-avoid-c-arrays): device code has no std::array
};

/// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"): 128 random bits
/// as a pure function of a key and a counter, so any element can be drawn without those before it.
SHARDGRAD_INLINE RandomBlock philox(std::uint64_t key, std::uint64_t counter) {
  auto key_low = static_cast<std::uint32_t>(key);
  auto key_high = static_cast<std::uint32_t>(key >> 32U);
  auto a = static_cast<std::uint32_t>(counter);
  auto b = static_cast<std::uint32_t>(counter >> 32U);
  std::uint32_t c = 0;
  std::uint32_t d = 0;
#ifndef __CUDACC__  // which unrolls by itself
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53U} * a;
    const std::uint64_t second = std::uint64_t{0xCD9E8D57U} * c;
    a = static_cast<std::uint32_t>(second >> 32U) ^ b ^ key_low;
    b = static_cast<std::uint32_t>(second);
    c = static_cast<std::uint32_t>(first >> 32U) ^ d ^ key_high;
    d = static_cast<std::uint32_t>(first);
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return {{a, b, c, d}};
}

/// A key for the `part`-th use of `key`, unrelated to those of other parts.
SHARDGRAD_INLINE std::uint64_t derive_key(std::uint64_t key, std::uint64_t part) {
  const RandomBlock block = philox(key, part);
  return std::uint64_t{block.word[1]} << 32U | block.word[0];
}

/// Maps random bits to [0, 1).
SHARDGRAD_INLINE float unit_interval(std::uint32_t bits) {
  return static_cast<float>(static_cast<std::int32_t>(bits >> 8U)) * 0x1p-24F;
}

}  // namespace shardgrad::detail
