#include <algorithm>
#include <utility>
#include <vector>

#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {
namespace {

/// The range of windows in which this tap lies inside the image.
std::pair<std::int64_t, std::int64_t> windows_inside(const Slide& slide, std::int64_t tap) {
  const auto first_to_reach = [&](std::int64_t position) {
    const std::int64_t distance = std::max<std::int64_t>(position - slide.position(0, tap), 0);
    return std::min(ceil_div(distance, slide.stride), slide.outputs);
  };
  return {first_to_reach(0), first_to_reach(slide.size)};
}

/// Calls `visit(output, input)` with the places in their planes of each window and each element
/// in it, tap by tap, so that the inner loops need not test for padding.
void for_each_pair(const Windows& windows, const auto& visit, const auto& after_each_tap) {
  const auto [rows, columns] = windows;
  for (std::int64_t row_tap = 0; row_tap < rows.taps; ++row_tap) {
    const auto [top, bottom] = windows_inside(rows, row_tap);
    for (std::int64_t column_tap = 0; column_tap < columns.taps; ++column_tap) {
      const auto [left, right] = windows_inside(columns, column_tap);
      for (std::int64_t row = top; row < bottom; ++row) {
        const std::int64_t line = rows.position(row, row_tap) * columns.size;
        for (std::int64_t column = left; column < right; ++column)
          visit(row * columns.outputs + column, line + columns.position(column, column_tap));
      }
      after_each_tap();
    }
  }
}

/// Calls `body(plane, source, target)` for each plane, with the target filled with zeros.
template <class T>
void for_each_plane(const Array& from, const Array& to, const auto& body) {
  parallel_for(to.size(0), from.size(1) + to.size(1), [&](std::int64_t begin, std::int64_t end) {
    Rows<T> sources(from, from.size(1));
    Rows<T> targets(to, to.size(1));
    for (std::int64_t plane = begin; plane < end; ++plane) {
      T* target = targets.draft(plane);
      std::fill_n(target, to.size(1), 0);
      body(plane, sources.read(plane), target);
      targets.commit(plane);
    }
  });
}

/// Each tap's elements are first collected side by side, so that comparing them vectorises. Where a
/// tap lies in the padding an earlier candidate remains, which changes nothing.
template <class T>
void find_largest(const Windows& windows, const T* x, T* out, std::int32_t* places) {
  const std::int64_t n = windows.rows.outputs * windows.columns.outputs;
  std::vector<T> candidates(n, -math::infinity<T>);
  std::vector<std::int32_t> candidate_places(n, -1);
  std::fill_n(places, n, -1);
  T* values = candidates.data();
  std::int32_t* from = candidate_places.data();
  const auto collect = [=](std::int64_t output, std::int64_t input) {
    values[output] = x[input];
    from[output] = static_cast<std::int32_t>(input);
  };
  for_each_pair(windows, collect, [=] {
    simd_for<T>(n, [=](std::int64_t i) { keep_largest(values[i], from[i], out[i], places[i]); });
  });
}

template <class T>
void pool(const Pool& kernel) {
  for_each_plane<T>(kernel.x, kernel.out, [&](std::int64_t plane, const T* x, T* out) {
    if (kernel.places.defined()) {
      return find_largest(kernel.windows, x, out,
                          kernel.places.data<std::int32_t>() + plane * kernel.out.size(1));
    }
    const auto add = [=](std::int64_t output, std::int64_t input) { out[output] += x[input]; };
    for_each_pair(kernel.windows, add, [] {});
  });
}

template <class T>
void unpool(const PoolBackward& kernel) {
  const std::int64_t n = kernel.grad.size(1);
  for_each_plane<T>(kernel.grad, kernel.x_grad, [&](std::int64_t plane, const T* grad, T* x_grad) {
    const auto add = [=](std::int64_t output, std::int64_t input) {
      x_grad[input] += grad[output];
    };
    if (!kernel.places.defined()) return for_each_pair(kernel.windows, add, [] {});
    const std::int32_t* places = kernel.places.data<std::int32_t>() + plane * n;
    for (std::int64_t output = 0; output < n; ++output) {
      if (places[output] >= 0) add(output, places[output]);
    }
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
