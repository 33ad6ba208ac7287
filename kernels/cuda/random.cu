#include "shardgrad/kernels/cuda/threads.cuh"
#include "shardgrad/kernels/distributions.h"

namespace shardgrad::kernels::cuda {
namespace {

constexpr int words = 4;  // of a Philox block

__device__ __forceinline__ Pack<std::int64_t, words> numbers_of(
    const detail::RandomBlock& block, const IntegerDistribution& distribution) {
  Pack<std::int64_t, words> numbers;
  unrolled<words>([&](int k) { numbers[k] = distribution(block.word[k]); });
  return numbers;
}

__device__ __forceinline__ Pack<float, words> numbers_of(const detail::RandomBlock& block,
                                                         const RealDistribution& distribution) {
  Pack<float, words> numbers;
  if (distribution.normal()) {
    const NormalPair low = normal_pair(block.word[0], block.word[1]);
    const NormalPair high = normal_pair(block.word[2], block.word[3]);
    numbers = {{low.first, low.second, high.first, high.second}};
  } else {
    unrolled<words>([&](int k) { numbers[k] = detail::unit_interval(block.word[k]); });
  }
  unrolled<words>([&](int k) { numbers[k] = distribution(numbers[k]); });
  return numbers;
}

/// A thread draws a Philox block. The first and the last may reach beyond the array.
template <class Kind>
__global__ void __launch_bounds__(block_size)
    draw(const Kind distribution, const detail::RandomKey key, std::int64_t blocks,
         const Elements out, std::int64_t count) {
  for_each_item(blocks, [&](std::int64_t item) {
    const auto numbers =
        numbers_of(detail::philox(key.key, key.offset / words + item), distribution);
    unrolled<words>([&](int k) {
      const std::int64_t index = item * words + k - key.offset % words;
      if (index >= 0 && index < count) write(out, index, numbers[k]);
    });
  });
}

}  // namespace

void run(Gpu& gpu, const Random& kernel) {
  const std::int64_t count = kernel.out.numel();
  if (count == 0) return;
  const std::int64_t blocks = ceil_div(kernel.key.offset % words + count, words);
  const auto draw_from = [&]<class Kind>(const Kind& distribution) {
    enqueue(gpu, draw<Kind>, grid_for(gpu, blocks), distribution, kernel.key, blocks,
            elements_of(kernel.out), count);
  };
  kernel.distribution == Distribution::integer ? draw_from(IntegerDistribution(kernel))
                                               : draw_from(RealDistribution(kernel));
}

}  // namespace shardgrad::kernels::cuda
