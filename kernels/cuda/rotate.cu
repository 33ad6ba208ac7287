#include "shardgrad/kernels/cuda/threads.cuh"

// A thread turns one pack of pairs.
namespace shardgrad::kernels::cuda {
namespace {

struct Rotation {
  Elements x;
  Elements cosines;
  Elements sines;
  Elements out;
  std::int64_t positions;
  std::int64_t heads;
  std::int64_t half;
  std::int64_t sample_stride;  // of x
  std::int64_t position_stride;
  std::int64_t head_stride;
};

template <class T, int Width>
__global__ void __launch_bounds__(block_size)
    rotate_packs(const Rotation job, T sign, std::int64_t packs) {
  for_each_item(packs, [&](std::int64_t pack) {
    const std::int64_t row = pack * Width / job.half;
    const std::int64_t pair = pack * Width - row * job.half;
    const std::int64_t token = row / job.heads;
    const std::int64_t sample = token / job.positions;
    const std::int64_t position = token - sample * job.positions;
    const std::int64_t from = sample * job.sample_stride + position * job.position_stride +
                              (row - token * job.heads) * job.head_stride + pair;
    Pack<T, Width> first = load<T, Width>(job.x, from);
    Pack<T, Width> second = load<T, Width>(job.x, from + job.half);
    const Pack<T, Width> cos = load<T, Width>(job.cosines, position * job.half + pair);
    const Pack<T, Width> sin = load<T, Width>(job.sines, position * job.half + pair);
    unrolled<Width>([&](int k) {
      const T old = first[k];
      first[k] = old * cos[k] - second[k] * sign * sin[k];
      second[k] = second[k] * cos[k] + old * sign * sin[k];
    });
    store(job.out, 2 * row * job.half + pair, first);
    store(job.out, (2 * row + 1) * job.half + pair, second);
  });
}

}  // namespace

void run(Gpu& gpu, const Rotate& kernel) {
  const Array& x = kernel.x;
  const Rotation job{elements_of(x),
                     elements_of(kernel.cosines),
                     elements_of(kernel.sines),
                     elements_of(kernel.out),
                     x.size(1),
                     x.size(2),
                     x.size(3) / 2,
                     x.stride(0),
                     x.stride(1),
                     x.stride(2)};
  const bool is_wide =
      (job.half | job.sample_stride | job.position_stride | job.head_stride) % wide == 0 &&
      allow_wide(job.x, job.cosines, job.sines, job.out);
  with_real_packs(x.dtype(), is_wide, [&]<class T, int Width>() {
    const std::int64_t packs = x.numel() / 2 / Width;
    enqueue(gpu, rotate_packs<T, Width>, grid_for(gpu, packs), job, kernel.backwards ? -1 : 1,
            packs);
  });
}

}  // namespace shardgrad::kernels::cuda
