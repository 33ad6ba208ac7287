#include "shardgrad/kernels/cpu/blocked_matmul.h"

#include <algorithm>
#include <numeric>

#include "shardgrad/kernels/cpu/packing.h"
#include "shardgrad/kernels/cpu/pairs.h"
#include "shardgrad/kernels/cpu/parallel.h"

// A matrix product blocked for the caches, after Goto. For one tile of the result, a block of b is
// packed into panels and stays in the second-level cache. Six rows of a at a time stay in the
// first-level cache, and are multiplied by every panel.
namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t patch_rows = TileProduct<float>::patch_rows;
constexpr std::int64_t block_rows = 8 * patch_rows;
constexpr std::int64_t tile_rows = 11 * block_rows;
constexpr std::int64_t tile_columns = 256;
constexpr std::int64_t column_unit = 64;  // the widest panel
constexpr std::int64_t most_steps = 384;

/// Where share `share` of `shares` begins, in whole units.
std::int64_t edge(std::int64_t size, std::int64_t unit, std::int64_t share, std::int64_t shares) {
  return std::min(size, ceil_div(size, unit) * share / shares * unit);
}

/// A thread's buffers. They start as zeros, since the padding of a last panel is multiplied too.
template <class T>
struct Workspace {
  static Workspace& current() {
    thread_local Workspace workspace;
    return workspace;
  }
  static Buffer<T> zeros(std::int64_t count) {
    Buffer<T> buffer = make_buffer<T>(count);
    std::fill_n(buffer.get(), count, 0);
    return buffer;
  }

  Buffer<T> panels = zeros(most_steps * tile_columns);
  Buffer<T> lines = make_buffer<T>(most_steps * std::max(block_rows, column_unit));
  Buffer<T> sums = make_buffer<T>(tile_rows * tile_columns);
  Buffer<T> bias = zeros(tile_columns);
};

/// Computes in T on elements that are `Stored`, with panels of `Panel` columns.
template <class T, class Stored, int Panel, bool Pairs = false>
class Product {
 public:
  explicit Product(const Matmul& kernel)
      : kernel_(kernel), a_(kernel.a), b_(kernel.b.transpose(0, 1)) {}

  void run_tile(std::int64_t first_row, std::int64_t rows, std::int64_t first_column,
                std::int64_t columns) const {
    Workspace<T>& space = Workspace<T>::current();
    Tile tile{first_column, columns, detail::round_up(columns, 16)};
    if (kernel_.bias.defined())
      copy_in(Strand(kernel_.bias) + first_column, columns, space.bias.get());
    // The depth is cut into equal blocks, so that the last is not tiny. CPUs that use narrow panels
    // have smaller caches, and get shorter blocks.
    const std::int64_t steps = ceil_div(kernel_.a.size(1), Operand::per_step);
    const std::int64_t block_steps =
        ceil_div(steps, ceil_div(steps, Panel == column_unit ? most_steps : 256));
    // Sums are taken in the result itself, unless that has another type or ends within a vector.
    tile.in_place = kernel_.out.array.dtype() == dtype_of<T> && tile.padded_columns == columns;
    tile.stride = tile.in_place ? kernel_.b.size(1) : tile.padded_columns;

    for (std::int64_t step = 0; step < steps; step += block_steps) {
      const std::int64_t count = std::min(block_steps, steps - step);
      pack_b({first_column, columns, step, count}, space);
      for (std::int64_t done = 0; done < rows; done += block_rows) {
        const Block block{first_row + done, std::min(block_rows, rows - done), step, count};
        const std::int64_t then = done + block_rows < rows ? done + block_rows : 0;
        const Prefetcher next =
            a_.prefetcher({first_row + then, std::min(block_rows, rows - then),
                           then > 0 ? step : step + count, count},
                          ceil_div(block.lines, patch_rows) * ceil_div(columns, Panel));
        T* sums = tile.in_place
                      ? place(kernel_.out.array, block.first_line, tile).direct_or(space.sums.get())
                      : space.sums.get() + (count == steps ? 0 : done * tile.stride);
        if (step == 0 && kernel_.out.accumulate && !tile.in_place) {
          std::fill_n(sums, block.lines * tile.stride, 0);
          for (std::int64_t i = 0; i < block.lines; ++i)
            copy_in(place(kernel_.out.array, block.first_line + i, tile), columns,
                    sums + i * tile.stride);
        }
        multiply(block, tile, sums, space, next);
        for (std::int64_t i = 0; step + count == steps && i < block.lines; ++i)
          finish_row(block.first_line + i, tile, sums + i * tile.stride);
      }
    }
  }

 private:
  using Operand = Side<T, Stored, Pairs>;
  using Block = Operand::Block;
  struct Tile {
    std::int64_t first_column;
    std::int64_t columns;
    std::int64_t padded_columns;
    bool in_place = false;
    std::int64_t stride = 0;  // of its sums
  };

  Strand place(const Array& array, std::int64_t row, const Tile& tile) const {
    return Strand(array) + (row * kernel_.b.size(1) + tile.first_column);
  }

  void pack_b(const Block& block, Workspace<T>& space) const {
    if (!b_.runs_along_depth()) return b_.template pack<Panel>(block, space.panels.get());
    for (std::int64_t first = 0; first < block.lines; first += Panel) {
      const std::int64_t count = std::min<std::int64_t>(Panel, block.lines - first);
      const auto [lines, stride] = b_.read(
          {block.first_line + first, count, block.first_step, block.steps}, space.lines.get());
      transpose_rows<Panel>(lines, stride, count, block.steps,
                            space.panels.get() + first * block.steps);
    }
  }

  void multiply(const Block& block, const Tile& tile, T* sums, Workspace<T>& space,
                Prefetcher next) const {
    const bool packed = !a_.runs_along_depth();
    // Pairing elements is quicker on panels that fill whole vectors. Plain copies need no such
    // width.
    constexpr int a_panel = Pairs ? block_rows : patch_rows;
    if (packed) a_.template pack<a_panel>(block, space.lines.get());
    const typename Operand::Lines a = packed
                                          ? typename Operand::Lines{space.lines.get(), block.steps}
                                          : a_.read(block, space.lines.get());
    const bool onto_sums = block.first_step > 0 || kernel_.out.accumulate;
    const T* bias = kernel_.bias.defined() ? space.bias.get() : nullptr;
    const T* panels = space.panels.get();
    for (std::int64_t i = 0; i < block.lines; i += patch_rows) {
      for (std::int64_t j = 0; j < tile.columns; j += Panel) {
        next.advance();
        T* c = sums + i * tile.stride + j;
        TileProduct<T, Pairs>{.rows = std::min(patch_rows, block.lines - i),
                              .columns = std::min<std::int64_t>(Panel, tile.padded_columns - j),
                              .depth = block.steps,
                              .a = packed
                                       ? a.data + i / a_panel * a_panel * block.steps + i % a_panel
                                       : a.data + i * a.stride,
                              .a_row_stride = packed ? 1 : a.stride,
                              .a_depth_stride = packed ? a_panel : 1,
                              .b = panels + j * block.steps,
                              .c = c,
                              .addend = onto_sums         ? c
                                        : bias != nullptr ? bias + j
                                                          : nullptr,
                              .b_stride = Panel,
                              .c_stride = tile.stride,
                              .addend_stride = onto_sums ? tile.stride : 0}
            .run();
      }
    }
  }

  static void write_row(const T* sums, std::int64_t count, const Strand& to) {
    std::int64_t done = 0;
    if constexpr (Pairs) {
      if (to.dtype == bfloat16) done = count / 32 * 32;
      pair_neighbours(sums, done / 2, to.data);
    }
    if (done < count) copy_out(sums + done, count - done, to + done, false);
  }

  /// Applies the activation and rounds, while the sums are in cache.
  void finish_row(std::int64_t row, const Tile& tile, T* sums) const {
    if (kernel_.pre_activation.defined())
      write_row(sums, tile.columns, place(kernel_.pre_activation, row, tile));
    if (kernel_.activation == Epilogue::relu)
      simd_for<T>(tile.padded_columns, [=](auto i) { sums[i] = functor::Relu{}(sums[i]); });
    if constexpr (functor::Real<T>) {
      if (kernel_.activation == Epilogue::gelu_tanh)
        simd_for<T>(tile.padded_columns, [=](auto i) { sums[i] = functor::GeluTanh{}(sums[i]); });
    }
    if (!tile.in_place) write_row(sums, tile.columns, place(kernel_.out.array, row, tile));
  }

  const Matmul& kernel_;
  Operand a_;
  Operand b_;
};

template <class Kind>
void run_tiles(const Matmul& kernel) {
  const std::int64_t rows = kernel.a.size(0);
  const std::int64_t columns = kernel.b.size(1);
  const bool is_small = rows * columns * kernel.a.size(1) / 32 < parallel_threshold;
  const TileGrid grid(rows, columns, is_small ? 1 : available_threads());
  const Kind product(kernel);
  const auto run = [&](std::int64_t tile) {
    const std::int64_t row = edge(rows, patch_rows, tile / grid.across, grid.down);
    const std::int64_t column = edge(columns, column_unit, tile % grid.across, grid.across);
    product.run_tile(row, edge(rows, patch_rows, tile / grid.across + 1, grid.down) - row, column,
                     edge(columns, column_unit, tile % grid.across + 1, grid.across) - column);
  };
  for (std::int64_t tile = 0; is_small && tile < grid.count(); ++tile) run(tile);
  if (!is_small) for_each_task(grid.count(), run);
}

template <class Stored>
void run_in_floats(const Matmul& kernel) {
  isa() == Isa::avx512 ? run_tiles<Product<float, Stored, column_unit>>(kernel)
                       : run_tiles<Product<float, Stored, 16>>(kernel);
}

}  // namespace

// Each tile packs its own part of both sides, so few tiles are cheap, but the threads must all be
// busy to the end. This takes the grid whose slowest thread has the least to do.
TileGrid::TileGrid(std::int64_t rows, std::int64_t columns, std::int64_t threads) {
  const std::int64_t patches = ceil_div(rows, patch_rows);
  const std::int64_t panels = ceil_div(columns, column_unit);
  const std::int64_t least_down = ceil_div(rows, tile_rows);
  const std::int64_t least_across = ceil_div(columns, tile_columns);
  std::int64_t lowest_cost = std::numeric_limits<std::int64_t>::max();
  for (std::int64_t wide = least_across; wide <= std::min(panels, least_across + threads); ++wide) {
    const std::int64_t rounds = ceil_div(least_down * wide, threads);
    for (const std::int64_t slots :
         {rounds * threads, 2 * rounds * threads, std::lcm(wide, threads) * rounds}) {
      const std::int64_t high = std::clamp(slots / wide, least_down, patches);
      // Where each thread gets whole rows of tiles, their unequal widths even out.
      const std::int64_t width =
          high % threads == 0 ? ceil_div(columns, wide) : ceil_div(panels, wide) * column_unit;
      // Packing costs about as much as a few more rows and columns would, and unequal cores end a
      // quarter of a tile apart.
      const std::int64_t tile_cost = (ceil_div(patches, high) * patch_rows + 12) * (width + 6);
      const std::int64_t cost =
          tile_cost * ceil_div(high * wide, threads) + (threads > 1 ? tile_cost / 4 : 0);
      if (cost >= lowest_cost) continue;
      lowest_cost = cost;
      down = high;
      across = wide;
    }
  }
}

void blocked_matmul(const Matmul& kernel) {
  using detail::BFloat16;
  switch (kernel.a.dtype()) {
    case bfloat16:
      if (has_bf16_instructions())
        return run_tiles<Product<float, BFloat16, column_unit, true>>(kernel);
      return run_in_floats<BFloat16>(kernel);
    case float16:
      return run_in_floats<detail::Float16>(kernel);
    case float32:
      return run_in_floats<float>(kernel);
    case float64:
      return run_tiles<Product<double, double, 16>>(kernel);
    default:
      return run_tiles<Product<std::int64_t, std::int64_t, 16>>(kernel);
  }
}

}  // namespace shardgrad::kernels::cpu
