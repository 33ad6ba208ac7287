#pragma once

#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {

/// The [positions, features] matrix of one head.
struct Head {
  Head(const Array& array, std::int64_t batch, std::int64_t head)
      : start(Strand(array, array.stride(3)) + (batch * array.stride(0) + head * array.stride(1))),
        row_stride(array.stride(2)),
        width(array.size(3)) {}

  Strand row(std::int64_t index) const { return start + index * row_stride; }
  template <class T>
  void read(std::int64_t first, std::int64_t count, T* to) const {
    if (const T* from = row(first).direct_or<T>(nullptr))
      return copy_rows<T>(from, row_stride, to, width, count);
    if (const auto* from = row(first).direct_or<detail::BFloat16>(nullptr))
      return copy_rows<T>(from, row_stride, to, width, count);
    for (std::int64_t i = 0; i < count; ++i) copy_in(row(first + i), width, to + i * width);
  }
  template <class T>
  void write(std::int64_t first, std::int64_t count, const T* from) const {
    if (T* to = row(first).direct_or<T>(nullptr))
      return copy_rows<T>(from, width, to, row_stride, count);
    if (auto* to = row(first).direct_or<detail::BFloat16>(nullptr))
      return copy_rows<T>(from, width, to, row_stride, count);
    for (std::int64_t i = 0; i < count; ++i)
      copy_out(from + i * width, width, row(first + i), false);
  }
  /// A head's rows are short and far apart. One tight loop over all of them lets their cache misses
  /// overlap.
  template <class T>
  void copy_rows(const auto* from, std::int64_t from_stride, auto* to, std::int64_t to_stride,
                 std::int64_t count) const {
    vectorised<T>([=, n = width](auto /*width*/) {
      constexpr std::int64_t run = 32;  // a constant length needs no loop set-up for each row
      for (std::int64_t i = 0; i < count; ++i) {
        const auto* source = from + i * from_stride;
        auto* target = to + i * to_stride;
        std::int64_t done = 0;
        for (; done + run <= n; done += run) {
#pragma omp simd
          for (std::int64_t j = 0; j < run; ++j)
            detail::convert(source[done + j], target[done + j]);
        }
#pragma omp simd
        for (std::int64_t j = done; j < n; ++j) detail::convert(source[j], target[j]);
      }
    });
  }

  Strand start;
  std::int64_t row_stride;
  std::int64_t width;
};

}  // namespace shardgrad::kernels::cpu
