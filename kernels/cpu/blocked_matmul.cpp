#include "shardgrad/kernels/cpu/blocked_matmul.h"

#include <algorithm>
#include <cstring>

#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/tile_product.h"

// Goto's scheme. A block of b is packed into panels and stays in the second-level cache, while six
// rows of a at a time stay in the first and meet every panel.
namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t panel = 16;  // columns
constexpr std::int64_t patch_rows = TileProduct<float>::patch_rows;
constexpr std::int64_t block_rows = 8 * patch_rows;
constexpr std::int64_t block_depth = 256;
constexpr std::int64_t block_bytes = 256 << 10;

template <class T>
struct Matrix {
  T* data;
  std::int64_t row_stride;
  std::int64_t column_stride;

  explicit Matrix(const Array& array)
      : data(array.data<T>()), row_stride(array.stride(0)), column_stride(array.stride(1)) {}
  T* at(std::int64_t row, std::int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

/// Cuts `depth` contiguous lines of `count` elements into panels [depth, Width].
template <int Width, class T>
void pack_lines(const T* from, std::int64_t stride, std::int64_t count, std::int64_t depth, T* to) {
  vectorised<T>([=](auto /*width*/) {
    constexpr std::int64_t ahead = 8;  // lines; they are too far apart for the hardware to guess
    for (std::int64_t k = 0; k < depth; ++k) {
      const T* line = from + k * stride;
      std::int64_t first = 0;
      for (; first + Width <= count; first += Width) {
        if (k + ahead < depth) __builtin_prefetch(line + ahead * stride + first);
        std::memcpy(to + first * depth + k * Width, line + first, Width * sizeof(T));
      }
      if (first < count) std::copy(line + first, line + count, to + first * depth + k * Width);
    }
  });
}

template <class T>
class Product {
 public:
  Product(const Array& a, const Array& b, const Sink& out, const Array& bias)
      : a_(a),
        b_(b),
        c_(out.array),
        bias_(bias.defined() ? bias.data<T>() : nullptr),
        accumulate_(out.accumulate),
        depth_(a.size(1)) {}

  void run(std::int64_t first_row, std::int64_t last_row, std::int64_t first_column,
           std::int64_t last_column) const {
    // Equal blocks, so that the last is not a sliver.
    const std::int64_t depth_step = ceil_div(depth_, ceil_div(depth_, block_depth));
    const std::int64_t column_step =
        block_bytes / std::int64_t{sizeof(T)} / depth_step / panel * panel;
    thread_local const Buffer<T> packed_b = make_buffer<T>(block_bytes / sizeof(T));
    thread_local const Buffer<T> packed_a = make_buffer<T>(block_rows * block_depth);
    for (std::int64_t column = first_column; column < last_column; column += column_step) {
      for (std::int64_t k = 0; k < depth_; k += depth_step) {
        const Block block{k, std::min(depth_step, depth_ - k), column,
                          std::min(column_step, last_column - column), packed_b.get()};
        pack_b(block);
        for (std::int64_t row = first_row; row < last_row; row += block_rows) {
          multiply_rows(block, row, std::min(block_rows, last_row - row), packed_a.get());
        }
      }
    }
  }

 private:
  struct Block {
    std::int64_t k;
    std::int64_t depth;
    std::int64_t column;
    std::int64_t columns;
    T* panels;
  };

  void pack_b(const Block& block) const {
    if (b_.column_stride == 1)
      return pack_lines<panel>(b_.at(block.k, block.column), b_.row_stride, block.columns,
                               block.depth, block.panels);
    for (std::int64_t j = 0; j < block.columns; j += panel) {
      transpose_rows<panel>(b_.at(block.k, block.column + j), b_.column_stride,
                            std::min(panel, block.columns - j), block.depth,
                            block.panels + j * block.depth);
    }
  }

  void multiply_rows(const Block& block, std::int64_t row, std::int64_t rows, T* packed_a) const {
    // A row-major a is read where it lies.
    const bool packed = a_.column_stride != 1;
    if (packed)
      pack_lines<patch_rows>(a_.at(row, block.k), a_.column_stride, rows, block.depth, packed_a);
    const bool onto_c = block.k > 0 || accumulate_;
    vectorised<T>([=, *this](auto width) {
      for (std::int64_t i = 0; i < rows; i += patch_rows) {
        for (std::int64_t j = 0; j < block.columns; j += panel) {
          T* c = c_.at(row + i, block.column + j);
          const T* bias = bias_ != nullptr ? bias_ + block.column + j : nullptr;
          TileProduct<T>{.rows = std::min(patch_rows, rows - i),
                         .columns = std::min(panel, block.columns - j),
                         .depth = block.depth,
                         .a = packed ? packed_a + i * block.depth : a_.at(row + i, block.k),
                         .a_row_stride = packed ? 1 : a_.row_stride,
                         .a_depth_stride = packed ? patch_rows : 1,
                         .b = block.panels + j * block.depth,
                         .c = c,
                         .addend = onto_c ? c : bias,
                         .b_stride = panel,
                         .c_stride = c_.row_stride,
                         .addend_stride = onto_c ? c_.row_stride : 0}
              .template run_inline<width / sizeof(T)>();
        }
      }
    });
  }

  Matrix<T> a_;
  Matrix<T> b_;
  Matrix<T> c_;
  const T* bias_;
  bool accumulate_;
  std::int64_t depth_;
};

/// How many of the threads split the rows; the others split the columns. Each packs its own b, so
/// a share needs enough rows to pay for that, but rows are what the ops before and after split.
std::int64_t row_shares(std::int64_t threads, std::int64_t rows, std::int64_t columns) {
  std::int64_t shares = threads;
  while (shares > 1 &&
         (threads % shares != 0 ||
          rows / shares < std::min<std::int64_t>(256, columns * shares / threads / 2)))
    --shares;
  return shares;
}

}  // namespace

void blocked_matmul(const Array& a, const Array& b, const Sink& out, const Array& bias) {
  const std::int64_t rows = a.size(0);
  const std::int64_t columns = b.size(1);
  const std::int64_t work = rows * columns * a.size(1) / 32;
  const std::int64_t threads = work < parallel_threshold ? 1 : available_threads();
  const std::int64_t down = row_shares(threads, rows, columns);
  const std::int64_t across = threads / down;
  const auto edge = [](std::int64_t size, std::int64_t unit, std::int64_t share,
                       std::int64_t shares) {
    return std::min(size, ceil_div(size, unit) * share / shares * unit);
  };
  with_compute_type(a.dtype(), [&]<class T>() {
    const Product<T> product(a, b, out, bias);
    parallel_for(threads, work, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t share = begin; share < end; ++share) {
        product.run(edge(rows, patch_rows, share / across, down),
                    edge(rows, patch_rows, share / across + 1, down),
                    edge(columns, panel, share % across, across),
                    edge(columns, panel, share % across + 1, across));
      }
    });
  });
}

}  // namespace shardgrad::kernels::cpu
