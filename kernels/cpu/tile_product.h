#pragma once

#include <array>
#include <cstdint>

#include "shardgrad/kernels/cpu/simd.h"

// The innermost loop of every product that oneDNN does not do. T is float, double or int64.
namespace shardgrad::kernels::cpu {

/// c = a b + addend, on one thread, for tiles that are in cache.
template <class T>
struct TileProduct {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  const T* a;  // [rows, depth], with any strides
  std::int64_t a_row_stride;
  std::int64_t a_depth_stride;
  const T* b;       // [depth, columns]
  T* c;             // [rows, columns]
  const T* addend;  // like c, or null
  std::int64_t b_stride = columns;
  std::int64_t c_stride = columns;
  std::int64_t addend_stride = columns;

  /// Six rows of two vectors leave four of AVX2's 16 registers for a and b.
  static constexpr std::int64_t patch_rows = 6;

  void run() const {
    vectorised<T>([tile = *this](auto width) { tile.template run_inline<width / sizeof(T)>(); });
  }

  /// For callers that are compiled per instruction set already.
  template <int Lanes>
  SHARDGRAD_INLINE void run_inline() const {
    strips<1, 1>(strips<1, Lanes>(strips<2, Lanes>(0)));
  }

 private:
  template <int Lanes>
  struct Register {
    // The attribute is lost on an alias. NOLINTNEXTLINE(modernize-use-using)
    typedef T Vector
        __attribute__((vector_size(Lanes * sizeof(T)), aligned(alignof(T)), may_alias));
    Vector value;
  };

  /// A patch of c that stays in registers along the whole depth.
  template <int Rows, int Vectors, int Lanes>
  SHARDGRAD_INLINE void patch(std::int64_t row, std::int64_t column) const {
    using Vector = typename Register<Lanes>::Vector;
    std::array<std::array<Register<Lanes>, Vectors>, Rows> sums{};
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i)
      __builtin_prefetch(c + (row + i) * c_stride + column + Vectors * Lanes - 1, 1);
    const T* left = a + row * a_row_stride;
    const T* right = b + column;
#pragma GCC unroll 2
    for (std::int64_t k = 0; k < depth; ++k, left += a_depth_stride, right += b_stride) {
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 2
        for (int j = 0; j < Vectors; ++j) {
          sums[i][j].value += left[i * a_row_stride] * reinterpret_cast<const Vector*>(right)[j];
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < Vectors; ++j) {
        if (addend != nullptr) {
          sums[i][j].value +=
              reinterpret_cast<const Vector*>(addend + (row + i) * addend_stride + column)[j];
        }
        reinterpret_cast<Vector*>(c + (row + i) * c_stride + column)[j] = sums[i][j].value;
      }
    }
  }

  /// Covers as many columns from `column` on as strips of this width can, and returns the next.
  template <int Vectors, int Lanes>
  SHARDGRAD_INLINE std::int64_t strips(std::int64_t column) const {
    constexpr int width = Vectors * Lanes;
    for (; column + width <= columns; column += width) {
      // Two patches of four rows keep both FMA units busy, where one of six and one of two would
      // not.
      std::int64_t row = 0;
      for (; row + patch_rows <= rows && row + 8 != rows; row += patch_rows)
        patch<patch_rows, Vectors, Lanes>(row, column);
      for (; row + 4 <= rows; row += 4) patch<4, Vectors, Lanes>(row, column);
      for (; row < rows; ++row) patch<1, Vectors, Lanes>(row, column);
    }
    return column;
  }
};

/// to[k, i] = from[i, k], for `count` <= Width rows of `from` and Width columns of `to`.
template <int Width, class T>
void transpose_rows(const T* from, std::int64_t stride, std::int64_t count, std::int64_t depth,
                    T* to) {
  if (count < Width) {
    for (std::int64_t i = 0; i < count; ++i) {
      for (std::int64_t k = 0; k < depth; ++k) to[k * Width + i] = from[i * stride + k];
    }
    return;
  }
  // The compiler turns a whole group of interleaved stores into shuffles.
  simd_for<T>(depth, [=](std::int64_t k) {
#pragma GCC unroll 32
    for (int i = 0; i < Width; ++i) to[k * Width + i] = from[i * stride + k];
  });
}

}  // namespace shardgrad::kernels::cpu
