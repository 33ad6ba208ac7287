#include "shardgrad/kernels/cuda/threads.cuh"

namespace shardgrad::kernels::cuda {
namespace {

/// A thread for each window. Without `places` it sums.
template <class T>
__global__ void __launch_bounds__(block_size)
    pool(const Windows windows, const Elements x, std::int64_t items, const Elements out,
         std::int32_t* places) {
  const Slide& rows = windows.rows;
  const Slide& columns = windows.columns;
  for_each_item(items, [&](std::int64_t item) {
    const std::int64_t line = item / columns.outputs;
    const std::int64_t plane = line / rows.outputs * rows.size * columns.size;
    T result = places != nullptr ? -math::infinity<T> : 0;
    std::int32_t best_place = -1;
#pragma unroll 1
    for (std::int64_t row_tap = 0; row_tap < rows.taps; ++row_tap) {
      const std::int64_t row = rows.position(line % rows.outputs, row_tap);
      if (row < 0 || row >= rows.size) continue;
#pragma unroll 1
      for (std::int64_t column_tap = 0; column_tap < columns.taps; ++column_tap) {
        const std::int64_t column = columns.position(item % columns.outputs, column_tap);
        if (column < 0 || column >= columns.size) continue;
        const auto place = static_cast<std::int32_t>(row * columns.size + column);
        const T value = read<T>(x, plane + place);
        if (places != nullptr) {
          keep_largest(value, place, result, best_place);
        } else {
          result += value;
        }
      }
    }
    write(out, item, result);
    if (places != nullptr) places[item] = best_place;
  });
}

/// The window that has `position` under this tap, or -1.
__device__ __forceinline__ std::int64_t window_at(const Slide& slide, std::int64_t position,
                                                  std::int64_t tap) {
  const std::int64_t distance = position - slide.position(0, tap);
  if (distance < 0) return -1;
  // It fits in 32 bits, in which a GPU divides much faster.
  const std::int64_t window = static_cast<unsigned>(distance) / static_cast<unsigned>(slide.stride);
  return window * slide.stride == distance && window < slide.outputs ? window : -1;
}

/// A thread for each element of the input visits the windows over it, so no atomics are needed.
template <class T>
__global__ void __launch_bounds__(block_size)
    unpool(const Windows windows, const Elements grad, const std::int32_t* places,
           std::int64_t items, const Elements x_grad) {
  const Slide& rows = windows.rows;
  const Slide& columns = windows.columns;
  for_each_item(items, [&](std::int64_t item) {
    const std::int64_t plane = item / (rows.size * columns.size);
    const auto place = static_cast<int>(item - plane * rows.size * columns.size);
    const auto width = static_cast<int>(columns.size);
    T total = 0;
#pragma unroll 1
    for (std::int64_t row_tap = 0; row_tap < rows.taps; ++row_tap) {
      const std::int64_t row = window_at(rows, place / width, row_tap);
      if (row < 0) continue;
#pragma unroll 1
      for (std::int64_t column_tap = 0; column_tap < columns.taps; ++column_tap) {
        const std::int64_t column = window_at(columns, place % width, column_tap);
        if (column < 0) continue;
        const std::int64_t output = (plane * rows.outputs + row) * columns.outputs + column;
        if (places == nullptr || places[output] == place) total += read<T>(grad, output);
      }
    }
    write(x_grad, item, total);
  });
}

}  // namespace

void run(Gpu& gpu, const Pool& kernel) {
  const std::int64_t items = kernel.out.numel();
  if (items == 0) return;
  with_real(kernel.x.dtype(), [&]<class T>() {
    enqueue(gpu, pool<T>, grid_for(gpu, items), kernel.windows, elements_of(kernel.x), items,
            elements_of(kernel.out), elements_of(kernel.places).as<std::int32_t>());
  });
}

void run(Gpu& gpu, const PoolBackward& kernel) {
  const std::int64_t items = kernel.x_grad.numel();
  if (items == 0) return;
  with_real(kernel.grad.dtype(), [&]<class T>() {
    enqueue(gpu, unpool<T>, grid_for(gpu, items), kernel.windows, elements_of(kernel.grad),
            elements_of(kernel.places).as<std::int32_t>(), items, elements_of(kernel.x_grad));
  });
}

}  // namespace shardgrad::kernels::cuda
