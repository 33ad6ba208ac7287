#pragma once

#include "shardgrad/kernels/cuda/threads.cuh"

// Products of square tiles through shared memory. A block is 16 by 16 threads, and each holds a
// patch of the result in registers, so that every value read from shared memory is used often.
namespace shardgrad::kernels::cuda {

/// Some rows of a matrix with any strides.
struct Matrix {
  Elements elements;
  std::int64_t start;
  std::int64_t row_stride;
  std::int64_t column_stride;
  int rows;
  int columns;
  bool is_wide;

  __device__ __forceinline__ std::int64_t index(int row, int column) const {
    return start + row * row_stride + column * column_stride;
  }
};

template <class T>
struct Tiles {
  static constexpr int threads_across = 16;
  static constexpr int span = sizeof(uint4) / sizeof(T);  // a patch's side is one 16-byte access
  static constexpr int side = threads_across * span;
  static_assert(threads_across * threads_across == block_size);

  using Patch = Pack<Pack<T, span>, span>;

  /// Where this thread's patch starts.
  static __device__ __forceinline__ int patch_row() { return threadIdx.x / threads_across * span; }
  static __device__ __forceinline__ int patch_column() {
    return threadIdx.x % threads_across * span;
  }
  /// Calls `body(i, j)` on a patch.
  template <class Body>
  static __device__ __forceinline__ void for_each(Body body) {
    unrolled<span>([&](int i) { unrolled<span>([&](int j) { body(i, j); }); });
  }

  /// a bᵀ, for up to `side` rows of each. Missing rows count as zeros.
  __device__ __forceinline__ Patch dot_rows(const Matrix& a, const Matrix& b) {
    Patch sums{};
    for (int first = 0; first < a.columns; first += side) {
      const int terms = a.columns - first < side ? a.columns - first : side;
      stage<true>(a, first, side, terms, left);
      stage<true>(b, first, side, terms, right);
      multiply(terms, sums);
    }
    return sums;
  }

  /// sums += weights b, for the `side` columns of b from `first` on.
  __device__ __forceinline__ void add_mixture(const Patch& weights, const Matrix& b, int first,
                                              Patch& sums) {
    for_each([&](int i, int j) {
      left[patch_column() + j][patch_row() / span].values[i] = weights[i][j];
    });
    stage<false>(b, first, b.rows, side, right);
    multiply(b.rows, sums);
  }

  /// Writes a tile, times `factor`, to the columns from `first` on.
  static __device__ __forceinline__ void put(const Patch& patch, T factor, const Matrix& to,
                                             int first) {
    for_each([&](int i, int j) {
      const int row = patch_row() + i;
      const int column = first + patch_column() + j;
      if (row < to.rows && column < to.columns)
        write(to.elements, to.index(row, column), patch[i][j] * factor);
    });
  }

  struct alignas(sizeof(uint4)) Vector {
    T values[span];
  };
  /// A row for each term of the sums. The spare vector puts successive rows in different banks.
  using Stage = Vector[side][threads_across + 1];
  Stage left;
  Stage right;

 private:
  /// Copies `rows` rows of `columns` columns from `first` on, with zeros beyond the matrix.
  template <bool Transposed>
  static __device__ __forceinline__ void stage(const Matrix& from, int first, int rows, int columns,
                                               Stage& to) {
    const auto place = [&](int row, int column) -> T& {
      return Transposed ? to[column][row / span].values[row % span]
                        : to[row][column / span].values[column % span];
    };
    const auto copy = [&]<int Width>(Pack<T, Width> zeros) {
      // Neighbouring threads take neighbouring rows, to avoid conflicts in shared memory's banks.
      const int row = threadIdx.x % side;
      if (row >= rows) return;
#pragma unroll 1
      for (int column = threadIdx.x / side * Width; column < columns;
           column += block_size / side * Width) {
        Pack<T, Width> values = zeros;
        if (row < from.rows && first + column < from.columns)
          values = load<T, Width>(from.elements, from.index(row, first + column));
        unrolled<Width>([&](int k) { place(row, column + k) = values[k]; });
      }
    };
    if constexpr (std::is_same_v<T, float>) {
      if (from.is_wide) return copy(Pack<T, wide>{});
    }
    copy(Pack<T, 1>{});
  }

  __device__ __forceinline__ void multiply(int terms, Patch& sums) const {
    __syncthreads();
#pragma unroll 4
    for (int term = 0; term < terms; ++term) {
      const Vector a = left[term][patch_row() / span];
      const Vector b = right[term][patch_column() / span];
      for_each([&](int i, int j) { sums[i][j] += a.values[i] * b.values[j]; });
    }
    __syncthreads();
  }
};

}  // namespace shardgrad::kernels::cuda
