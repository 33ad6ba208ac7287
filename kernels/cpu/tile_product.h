#pragma once

#include <cstdint>

namespace shardgrad::kernels::cpu {

/// c = a b, or c += a b, on one thread and without packing: for tiles that are already in cache,
/// and for the types that oneDNN lacks. T is float, double or int64.
template <class T>
struct TileProduct {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  const T* a;  // [rows, depth], with any strides
  std::int64_t a_row_stride;
  std::int64_t a_depth_stride;
  const T* b;  // [depth, columns], contiguous
  T* c;        // [rows, columns], contiguous
  bool accumulate;

  void run() const;
};

}  // namespace shardgrad::kernels::cpu
