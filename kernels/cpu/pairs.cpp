#include "shardgrad/kernels/cpu/pairs.h"

#include <oneapi/dnnl/dnnl.h>

#include <cstring>

#include "shardgrad/core/check.h"
#include "shardgrad/kernels/cpu/tile_product.h"

namespace shardgrad::kernels::cpu {

#ifdef __x86_64__

namespace {

using Floats = Register<float, 16>::Vector;

/// Rounds 32 floats, and leaves those of `low` in the lower half.
[[gnu::target("avx512f")]] inline void round_both(const float* low, const float* high, Floats& to) {
  asm("vcvtne2ps2bf16 %1, %2, %0"
      : "=v"(to)
      : "v"(*reinterpret_cast<const Floats*>(low)), "v"(*reinterpret_cast<const Floats*>(high)));
}

}  // namespace

bool has_bf16_instructions() {
  constexpr unsigned level = dnnl_cpu_isa_avx512_core_bf16;
  static const bool found = (dnnl_get_effective_cpu_isa() & level) == level;
  return found;
}

[[gnu::target("avx512f")]] void pair_neighbours(const float* from, std::int64_t pairs, void* to) {
  for (std::int64_t i = 0; i < pairs; i += 16) {
    Floats both;
    round_both(from + 2 * i, from + 2 * i + 16, both);
    std::memcpy(static_cast<std::byte*>(to) + i * sizeof(float), &both, sizeof(both));
  }
}

[[gnu::target("avx512f,avx512bw")]] void pair_rows(const float* from, std::int64_t rows,
                                                   std::int64_t columns, float* to) {
  static constexpr std::array<float, 16> zeros{};
  Register<std::uint16_t, 32>::Vector interleaving{};
  for (int i = 0; i < 32; ++i) interleaving[i] = i / 2 + i % 2 * 16;
  for (std::int64_t row = 0; row < rows; row += 2, from += 2 * columns, to += columns) {
    for (std::int64_t i = 0; i < columns; i += 16) {
      Floats both;
      round_both(from + i, row + 1 < rows ? from + columns + i : zeros.data(), both);
      asm("vpermw %0, %1, %0" : "+v"(both) : "v"(interleaving));
      *reinterpret_cast<Floats*>(to + i) = both;
    }
  }
}

#else

bool has_bf16_instructions() { return false; }
void pair_neighbours(const float*, std::int64_t, void*) { detail::fail("no bfloat16 pairs"); }
void pair_rows(const float*, std::int64_t, std::int64_t, float*) {
  detail::fail("no bfloat16 pairs");
}

#endif

}  // namespace shardgrad::kernels::cpu
