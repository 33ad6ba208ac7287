#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "shardgrad/kernels/cpu/simd.h"

// The innermost loop of every product that oneDNN does not do. T is float, double or int64.
namespace shardgrad::kernels::cpu {

template <class T, int Lanes>
struct Register {
  // The attribute is lost on an alias. NOLINTNEXTLINE(modernize-use-using)
  typedef T Vector __attribute__((vector_size(Lanes * sizeof(T)), aligned(alignof(T)), may_alias));
  Vector value;
};

#ifdef __x86_64__
/// Adds both products of `left` and each pair of `right`; see pairs.h.
[[gnu::target("avx512f")]] inline void add_pair_products(Register<float, 16>& sums,
                                                         const float& left,
                                                         const Register<float, 16>& right) {
  Register<float, 16>::Vector spread;
  asm("vbroadcastss %1, %0" : "=v"(spread) : "m"(left));
  asm("vdpbf16ps %1, %2, %0" : "+v"(sums.value) : "v"(spread), "v"(right.value));
}
#endif

/// c = a b + addend, on one thread, for tiles that are in cache. With `Pairs`, `a` and `b` hold
/// pairs of bfloat16, and the columns are a multiple of 16.
template <class T, bool Pairs = false>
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

  /// A patch of six rows by two vectors takes 12 of AVX2's 16 registers, and leaves four for a and
  /// b. AVX-512 has 32 registers, so its patches are four vectors wide.
  static constexpr std::int64_t patch_rows = 6;

  void run() const {
    vectorised<T>([tile = *this](auto width) {
      constexpr int lanes = width / sizeof(T);
      if constexpr (width == 64) {
        const std::int64_t done = tile.template strips<1, lanes>(
            tile.template strips<2, lanes>(tile.template strips<4, lanes>(0)));
        if constexpr (!Pairs) tile.template strips<1, 1>(done);
      } else if constexpr (!Pairs) {
        tile.template strips<1, 1>(
            tile.template strips<1, lanes>(tile.template strips<2, lanes>(0)));
      }
    });
  }

 private:
  /// A patch of c that stays in registers along the whole depth.
  template <int Rows, int Vectors, int Lanes>
  SHARDGRAD_INLINE void patch(std::int64_t row, std::int64_t column) const {
    using Vector = typename Register<T, Lanes>::Vector;
    std::array<std::array<Register<T, Lanes>, Vectors>, Rows> sums{};
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = Lanes * sizeof(T) == 64 ? 1 : Vectors; j <= Vectors; ++j)
        __builtin_prefetch(c + (row + i) * c_stride + column + j * Lanes - 1, 1);
    }
    const T* left = a + row * a_row_stride;
    const T* right = b + column;
#pragma GCC unroll 2
    for (std::int64_t k = 0; k < depth; ++k, left += a_depth_stride, right += b_stride) {
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          const Register<T, Lanes> factors{reinterpret_cast<const Vector*>(right)[j]};
          if constexpr (Pairs) {
            add_pair_products(sums[i][j], left[i * a_row_stride], factors);
          } else {
            sums[i][j].value += left[i * a_row_stride] * factors.value;
          }
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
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
      // Two patches of four rows keep both FMA units busy; one of six and one of two would not.
      std::int64_t row = 0;
      for (; row + patch_rows <= rows && row + 8 != rows; row += patch_rows)
        patch<patch_rows, Vectors, Lanes>(row, column);
      for (; row + 4 <= rows; row += 4) patch<4, Vectors, Lanes>(row, column);
      for (; row < rows; ++row) patch<1, Vectors, Lanes>(row, column);
    }
    return column;
  }
};

/// Transposes a square in registers, by interleaving each row with the row half a square below it,
/// log2(lanes) times.
template <class T, int... Lane>
SHARDGRAD_INLINE void transpose_square(const T* from, std::int64_t from_stride, T* to,
                                       std::int64_t to_stride,
                                       std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int lanes = sizeof...(Lane);
  using Vector = typename Register<T, lanes>::Vector;
  std::array<Register<T, lanes>, lanes> rows;
  ((rows[Lane].value = *reinterpret_cast<const Vector*>(from + Lane * from_stride)), ...);
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
    std::array<Register<T, lanes>, lanes> next;
#pragma GCC unroll 8
    for (int i = 0; i < lanes / 2; ++i) {
      const Vector upper = rows[i].value;
      const Vector lower = rows[i + lanes / 2].value;
#ifdef __clang__
      next[2 * i].value = __builtin_shufflevector(upper, lower, (Lane / 2 + Lane % 2 * lanes)...);
      next[2 * i + 1].value =
          __builtin_shufflevector(upper, lower, (lanes / 2 + Lane / 2 + Lane % 2 * lanes)...);
#else  // GCC has the other only from version 12 on
      const decltype(upper < lower) order{(Lane / 2 + Lane % 2 * lanes)...};
      next[2 * i].value = __builtin_shuffle(upper, lower, order);
      next[2 * i + 1].value = __builtin_shuffle(upper, lower, order + lanes / 2);
#endif
    }
    ((rows[Lane].value = next[Lane].value), ...);
  }
  ((*reinterpret_cast<Vector*>(to + Lane * to_stride) = rows[Lane].value), ...);
}

/// to[k, i] = from[i, k], for `count` <= Width rows of `from` and Width columns of `to`.
template <int Width, class T>
void transpose_rows(const T* from, std::int64_t stride, std::int64_t count, std::int64_t depth,
                    T* to) {
  vectorised<T>([=](auto width) {
    constexpr int lanes = width / sizeof(T);
    const std::int64_t whole_rows = count / lanes * lanes;
    const std::int64_t whole_depth = depth / lanes * lanes;
    for (std::int64_t i = 0; i < whole_rows; i += lanes) {
      for (std::int64_t k = 0; k < whole_depth; k += lanes)
        transpose_square(from + i * stride + k, stride, to + k * Width + i, Width,
                         std::make_integer_sequence<int, lanes>{});
    }
    for (std::int64_t i = 0; i < count; ++i) {
      for (std::int64_t k = i < whole_rows ? whole_depth : 0; k < depth; ++k)
        to[k * Width + i] = from[i * stride + k];
    }
  });
}

}  // namespace shardgrad::kernels::cpu
