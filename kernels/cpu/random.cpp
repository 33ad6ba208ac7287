#include "shardgrad/kernels/cpu/random.h"

#include <algorithm>
#include <array>

#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"
#include "shardgrad/kernels/distributions.h"

namespace shardgrad::kernels::cpu {
namespace {

using detail::unit_interval;

constexpr std::int64_t random_block = 1024;
using Words = std::array<std::uint32_t, random_block + 8>;

/// Draws the whole Philox blocks around n <= `random_block` numbers, and returns where those start.
std::int64_t draw_words(detail::RandomKey key, std::int64_t n, Words& words) {
  const std::int64_t first = key.offset / 4;
  std::uint32_t* out = words.data();
  simd_for<float>(ceil_div(key.offset + n, 4) - first, [=](std::int64_t i) {
    const auto [a, b, c, d] = detail::philox(key.key, first + i).word;
    out[4 * i] = a;
    out[4 * i + 1] = b;
    out[4 * i + 2] = c;
    out[4 * i + 3] = d;
  });
  return key.offset % 4;
}

void draw_normal(detail::RandomKey key, std::int64_t n, float* out) {
  Words words;
  const std::int64_t skip = draw_words(key, n, words);
  for (std::int64_t pair = skip / 2 * 2; pair < skip + n; pair += 2) {
    const NormalPair both = normal_pair(words[pair], words[pair + 1]);
    if (pair >= skip) out[pair - skip] = both.first;
    if (pair + 1 < skip + n) out[pair + 1 - skip] = both.second;
  }
}

void draw_integers(const Random& kernel, detail::RandomKey key, std::int64_t n, Strand out) {
  Words words;
  std::array<std::int64_t, random_block> values;
  const std::int64_t skip = draw_words(key, n, words);
  const IntegerDistribution distribution(kernel);
  for (std::int64_t i = 0; i < n; ++i) values[i] = distribution(words[skip + i]);
  store(values.data(), n, out);
}

void draw_reals(const Random& kernel, detail::RandomKey key, std::int64_t n, Strand out) {
  std::array<float, random_block> buffer;
  float* values = buffer.data();
  const RealDistribution distribution(kernel);
  distribution.normal() ? draw_normal(key, n, values) : draw_uniform(key, n, values);
  simd_for<float>(n, [=](std::int64_t i) { values[i] = distribution(values[i]); });
  store(values, n, out);
}

}  // namespace

void draw_uniform(detail::RandomKey key, std::int64_t n, float* out) {
  Words words;
  for (std::int64_t first = 0; first < n; first += random_block) {
    const std::int64_t count = std::min(random_block, n - first);
    const std::uint32_t* bits =
        words.data() + draw_words({key.key, key.offset + first}, count, words);
    simd_for<float>(count, [=](std::int64_t i) { out[first + i] = unit_interval(bits[i]); });
  }
}

void run(const Random& kernel) {
  const Strand out(kernel.out);
  const auto draw = kernel.distribution == Distribution::integer ? draw_integers : draw_reals;
  const auto length = [&](std::int64_t /*item*/) { return kernel.out.numel(); };
  parallel_for_blocks(1, random_block, length,
                      [&](auto /*item*/, auto first, auto n, auto /*number*/) {
                        draw(kernel, {kernel.key.key, kernel.key.offset + first}, n, out + first);
                      });
}

}  // namespace shardgrad::kernels::cpu
