#pragma once

#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels::cpu {

/// One product with its bias and activation, for matrices that are not empty and have a unit stride
/// along rows or columns. They are floating-point or int64. The bits do not depend on the threads.
void blocked_matmul(const Matmul& kernel);

/// How the result is cut up among the threads.
struct TileGrid {
  TileGrid(std::int64_t rows, std::int64_t columns, std::int64_t threads);
  std::int64_t count() const { return down * across; }

  std::int64_t down = 1;
  std::int64_t across = 1;
};

}  // namespace shardgrad::kernels::cpu
