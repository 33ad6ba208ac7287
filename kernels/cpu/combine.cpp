#include "shardgrad/kernels/cpu/combine.h"

#include <algorithm>
#include <array>

#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t combine_block = 2048;

template <class T>
void fold(Combination how, std::int64_t n, const T* a, const T* b, T* out) {
  if (how == Combination::min) {
    simd_for<T>(n, [=](std::int64_t i) { out[i] = math::minimum(a[i], b[i]); });
  } else if (how == Combination::max) {
    simd_for<T>(n, [=](std::int64_t i) { out[i] = math::maximum(a[i], b[i]); });
  } else {
    simd_for<T>(n, [=](std::int64_t i) { out[i] = a[i] + b[i]; });
  }
}

}  // namespace

void combine(Combination how, DType dtype, std::span<const std::span<std::byte>> parts,
             std::span<std::byte> out, int divisor) {
  const auto strand = [&](std::span<std::byte> bytes) {
    Strand elements;
    elements.data = bytes.data();
    elements.dtype = dtype;
    return elements;
  };
  const std::int64_t count = std::ssize(out) / element_size(dtype);
  with_compute_type(dtype, [&]<class T>() {
    alignas(64) std::array<T, combine_block> buffer;
    alignas(64) std::array<T, combine_block> totals;
    T* total = totals.data();
    for (std::int64_t first = 0; first < count; first += combine_block) {
      const std::int64_t n = std::min(combine_block, count - first);
      const T* so_far = load(strand(parts[0]) + first, n, total);
      for (const std::span<std::byte> part : parts.subspan(1)) {
        fold(how, n, std::exchange(so_far, total), load(strand(part) + first, n, buffer.data()),
             total);
      }
      if (divisor != 1) {
        const T* sum = std::exchange(so_far, total);
        const auto terms = static_cast<T>(divisor);
        simd_for<T>(n, [=](std::int64_t i) { total[i] = sum[i] / terms; });
      }
      store(so_far, n, strand(out) + first);
    }
  });
}

}  // namespace shardgrad::kernels::cpu
