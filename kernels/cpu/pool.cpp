#include <algorithm>
#include <vector>

#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {
namespace {

/// Calls `body(plane, under)` for each tap and each of `planes` planes. `under` has each window's
/// place in the plane for that tap, or -1 in the padding. With it, one loop crosses a whole plane,
/// which vectorises better than loops over short rows.
void for_each_tap(const Windows& windows, std::int64_t planes, const auto& body) {
  const auto [rows, columns] = windows;
  std::vector<std::int32_t> under(rows.outputs * columns.outputs);
  for (std::int64_t tap = 0; tap < rows.taps * columns.taps; ++tap) {
    const std::int64_t row_tap = tap / columns.taps;
    const std::int64_t column_tap = tap % columns.taps;
    auto place = under.begin();
    for (std::int64_t i = 0; i < rows.outputs; ++i) {
      for (std::int64_t j = 0; j < columns.outputs; ++j) {
        const std::int64_t row = rows.position(i, row_tap);
        const std::int64_t column = columns.position(j, column_tap);
        const bool inside = row >= 0 && row < rows.size && column >= 0 && column < columns.size;
        *place++ = static_cast<std::int32_t>(inside ? row * columns.size + column : -1);
      }
    }
    for (std::int64_t plane = 0; plane < planes; ++plane) body(plane, under.data());
  }
}

/// Calls `body(first, planes, source, target)` for runs of planes, with the target filled with 0.
template <class T>
void for_each_run_of_planes(const Array& from, const Array& to, const auto& body) {
  constexpr std::int64_t most_planes = 32;  // they share the work of finding each tap's places
  parallel_for(to.size(0), from.size(1) + to.size(1), [&](std::int64_t begin, std::int64_t end) {
    const Buffer<T> sources = make_buffer<T>(std::min(most_planes, end - begin) * from.size(1));
    const Buffer<T> targets = make_buffer<T>(std::min(most_planes, end - begin) * to.size(1));
    for (std::int64_t first = begin; first < end; first += most_planes) {
      const std::int64_t planes = std::min(most_planes, end - first);
      const Strand result = Strand(to) + first * to.size(1);
      T* target = result.direct_or(targets.get());
      std::fill_n(target, planes * to.size(1), 0);
      body(first, planes,
           load(Strand(from) + first * from.size(1), planes * from.size(1), sources.get()), target);
      store(target, planes * to.size(1), result);
    }
  });
}

template <class T>
void pool(const Pool& kernel) {
  const std::int64_t size = kernel.x.size(1);
  const std::int64_t n = kernel.out.size(1);
  const auto add_up = [&](auto /*first*/, auto planes, const T* x, T* out) {
    for_each_tap(kernel.windows, planes, [=](std::int64_t plane, const std::int32_t* under) {
      for (std::int64_t i = 0; i < n; ++i) {
        if (under[i] >= 0) out[plane * n + i] += x[plane * size + under[i]];
      }
    });
  };
  if (!kernel.places.defined()) return for_each_run_of_planes<T>(kernel.x, kernel.out, add_up);

  const auto find_largest = [&](auto first, auto planes, const T* images, T* out) {
    std::int32_t* places = kernel.places.data<std::int32_t>() + first * n;
    std::fill_n(places, planes * n, -1);
    std::fill_n(out, planes * n, -math::infinity<T>);
    for_each_tap(kernel.windows, planes, [&](std::int64_t plane, const std::int32_t* under) {
      const T* x = images + plane * size;
      simd_for<T>(n, [=, best = out + plane * n, place = places + plane * n](std::int64_t i) {
        keep_largest(x[under[i] < 0 ? 0 : under[i]], under[i], best[i], place[i]);
      });
    });
  };
  for_each_run_of_planes<T>(kernel.x, kernel.out, find_largest);
}

template <class T>
void unpool(const PoolBackward& kernel) {
  const std::int64_t size = kernel.x_grad.size(1);
  const std::int64_t n = kernel.grad.size(1);
  for_each_run_of_planes<T>(
      kernel.grad, kernel.x_grad, [&](auto first, auto planes, const T* grad, T* x_grad) {
        const auto add_at = [=](std::int64_t plane, const std::int32_t* places) {
          for (std::int64_t i = 0; i < n; ++i) {
            if (places[i] >= 0) x_grad[plane * size + places[i]] += grad[plane * n + i];
          }
        };
        if (!kernel.places.defined()) return for_each_tap(kernel.windows, planes, add_at);
        for (std::int64_t plane = 0; plane < planes; ++plane)
          add_at(plane, kernel.places.data<std::int32_t>() + (first + plane) * n);
      });
}

}  // namespace

void run(const Pool& kernel) {
  with_real(kernel.x.dtype(), [&]<class T>() { pool<T>(kernel); });
}

void run(const PoolBackward& kernel) {
  with_real(kernel.grad.dtype(), [&]<class T>() { unpool<T>(kernel); });
}

}  // namespace shardgrad::kernels::cpu
