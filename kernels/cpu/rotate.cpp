#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {

/// A token is a position of one sample, with all its heads.
template <class T>
static void rotate_tokens(const Rotate& kernel, std::int64_t begin, std::int64_t end) {
  const Array& x = kernel.x;
  const std::int64_t positions = x.size(1);
  const std::int64_t heads = x.size(2);
  const std::int64_t half = x.size(3) / 2;
  const T sign = kernel.backwards ? -1 : 1;
  const Buffer<T> buffer = make_buffer<T>(heads * 2 * half);
  Rows<T> outputs(kernel.out, heads * 2 * half);
  for (std::int64_t token = begin; token < end; ++token) {
    const std::int64_t position = token % positions;
    const Strand start = Strand(x) + (token / positions * x.stride(0) + position * x.stride(1));
    const T* in = buffer.get();
    if (x.stride(2) == 2 * half) {
      in = load(start, heads * 2 * half, buffer.get());
    } else {
      for (std::int64_t head = 0; head < heads; ++head)
        copy_in(start + head * x.stride(2), 2 * half, buffer.get() + head * 2 * half);
    }
    const T* cos = kernel.cosines.data<T>() + position * half;
    const T* sin = kernel.sines.data<T>() + position * half;
    T* out = outputs.draft(token);
    vectorised<T>([=](auto /*width*/) {
      for (std::int64_t first = 0; first < heads * 2 * half; first += 2 * half) {
#pragma omp simd
        for (std::int64_t i = 0; i < half; ++i) {
          out[first + i] = in[first + i] * cos[i] - in[first + half + i] * sign * sin[i];
          out[first + half + i] = in[first + half + i] * cos[i] + in[first + i] * sign * sin[i];
        }
      }
    });
    outputs.commit(token);
  }
}

void run(const Rotate& kernel) {
  const Array& x = kernel.x;
  with_real(x.dtype(), [&]<class T>() {
    parallel_for(
        x.size(0) * x.size(1), x.size(2) * x.size(3),
        [&](std::int64_t begin, std::int64_t end) { rotate_tokens<T>(kernel, begin, end); });
  });
}

}  // namespace shardgrad::kernels::cpu
