#include "shardgrad/kernels/cpu/tile_product.h"

#include <array>

#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {
namespace {

template <class T, int Lanes>
struct Register {
  // The attribute is lost on an alias. NOLINTNEXTLINE(modernize-use-using)
  typedef T Vector __attribute__((vector_size(Lanes * sizeof(T)), aligned(alignof(T)), may_alias));
  Vector value;
};

/// A patch of c that stays in registers along the whole depth.
template <int Rows, int Vectors, int Lanes, class T>
SHARDGRAD_INLINE void patch(const TileProduct<T>& p, std::int64_t row, std::int64_t column) {
  using Vector = typename Register<T, Lanes>::Vector;
  std::array<std::array<Register<T, Lanes>, Vectors>, Rows> sums{};
  const T* a = p.a + row * p.a_row_stride;
  const T* b = p.b + column;
  for (std::int64_t k = 0; k < p.depth; ++k, a += p.a_depth_stride, b += p.columns) {
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < Vectors; ++j) {
        sums[i][j].value += a[i * p.a_row_stride] * reinterpret_cast<const Vector*>(b)[j];
      }
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
    auto* c = reinterpret_cast<Vector*>(p.c + (row + i) * p.columns + column);
#pragma GCC unroll 2
    for (int j = 0; j < Vectors; ++j)
      c[j] = p.accumulate ? c[j] + sums[i][j].value : sums[i][j].value;
  }
}

/// Covers as many columns from `column` on as strips of this width can, and returns the next.
template <int Vectors, int Lanes, class T>
SHARDGRAD_INLINE std::int64_t strips(const TileProduct<T>& p, std::int64_t column) {
  constexpr int width = Vectors * Lanes;
  for (; column + width <= p.columns; column += width) {
    // Six rows of two vectors leave four of AVX2's 16 registers for a and b. Two patches of four
    // rows keep both FMA units busy, where one of six and one of two would not.
    std::int64_t row = 0;
    for (; row + 6 <= p.rows && row + 8 != p.rows; row += 6)
      patch<6, Vectors, Lanes>(p, row, column);
    for (; row + 4 <= p.rows; row += 4) patch<4, Vectors, Lanes>(p, row, column);
    for (; row < p.rows; ++row) patch<1, Vectors, Lanes>(p, row, column);
  }
  return column;
}

}  // namespace

template <class T>
void TileProduct<T>::run() const {
  vectorised<T>([p = *this](auto width) {
    constexpr int lanes = width / sizeof(T);
    strips<1, 1>(p, strips<1, lanes>(p, strips<2, lanes>(p, 0)));
  });
}

template struct TileProduct<float>;
template struct TileProduct<double>;
template struct TileProduct<std::int64_t>;

}  // namespace shardgrad::kernels::cpu
