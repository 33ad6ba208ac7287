#pragma once

#include <cstring>

#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/tile_product.h"

namespace shardgrad::kernels::cpu {

/// Asks for a block's memory a little at a time, so that it arrives while another block is being
/// multiplied. Its runs are too short and too far apart for the hardware to guess.
class Prefetcher {
 public:
  Prefetcher() = default;
  /// `advance` will be called `calls` times.
  Prefetcher(const void* start, std::int64_t runs, std::int64_t run_bytes,
             std::int64_t stride_bytes, std::int64_t calls)
      : run_(static_cast<const char*>(start)),
        runs_(runs),
        run_bytes_(run_bytes),
        stride_bytes_(stride_bytes),
        runs_per_call_(ceil_div(runs, calls)) {}

  void advance() {
    for (std::int64_t i = 0; i < runs_per_call_ && runs_ > 0; ++i, --runs_, run_ += stride_bytes_) {
      for (std::int64_t byte = 0; byte < run_bytes_; byte += 64)
        __builtin_prefetch(run_ + byte, 0, 2);
      __builtin_prefetch(run_ + run_bytes_ - 1, 0, 2);
    }
  }

 private:
  const char* run_ = nullptr;
  std::int64_t runs_ = 0;
  std::int64_t run_bytes_ = 0;
  std::int64_t stride_bytes_ = 0;
  std::int64_t runs_per_call_ = 0;
};

/// One side of a product, as lines that run along its depth: the rows of a, or the columns of b.
/// It hands out blocks of them as Ts, so 16-bit elements are widened or paired while in cache.
/// A step is one T along the depth.
template <class T, class Stored, bool Pairs>
class Side {
 public:
  static constexpr std::int64_t per_step = Pairs ? 2 : 1;

  /// `lines` is [lines, depth].
  explicit Side(const Array& lines)
      : data_(reinterpret_cast<const Stored*>(lines.bytes().data())),
        line_stride_(lines.stride(0)),
        depth_stride_(lines.stride(1)),
        depth_(lines.size(1)) {}

  bool runs_along_depth() const { return depth_stride_ == 1; }

  struct Block {
    std::int64_t first_line;
    std::int64_t lines;
    std::int64_t first_step;
    std::int64_t steps;
  };
  struct Lines {
    const T* data;
    std::int64_t stride;
  };

  Prefetcher prefetcher(const Block& block, std::int64_t calls) const {
    const std::int64_t k = block.first_step * per_step;
    const std::int64_t count = std::min(block.steps * per_step, depth_ - k);
    if (count <= 0 || block.lines <= 0) return {};
    const Stored* start = data_ + block.first_line * line_stride_ + k * depth_stride_;
    constexpr std::int64_t bytes = sizeof(Stored);
    if (runs_along_depth()) return {start, block.lines, count * bytes, line_stride_ * bytes, calls};
    return {start, count, block.lines * bytes, depth_stride_ * bytes, calls};
  }

  /// For a side that `runs_along_depth`: the block's lines in place, or converted into `buffer`.
  Lines read(const Block& block, T* buffer) const {
    const Stored* from = data_ + block.first_line * line_stride_ + block.first_step * per_step;
    const std::int64_t count =
        std::min(block.steps * per_step, depth_ - block.first_step * per_step);
    const bool whole_pairs = Pairs && (count | line_stride_) % 2 == 0 &&
                             reinterpret_cast<std::uintptr_t>(from) % sizeof(T) == 0;
    if (std::is_same_v<T, Stored> || whole_pairs)
      return {reinterpret_cast<const T*>(from), line_stride_ / per_step};
    vectorised<T>([=, stride = line_stride_](auto /*width*/) {
      for (std::int64_t line = 0; line < block.lines; ++line) {
        T* to = buffer + line * block.steps;
        if constexpr (Pairs) {
          to[block.steps - 1] = 0;
          std::memcpy(to, from + line * stride, count * sizeof(Stored));
        } else {
#pragma omp simd
          for (std::int64_t i = 0; i < count; ++i) detail::convert(from[line * stride + i], to[i]);
        }
      }
    });
    return {buffer, block.steps};
  }

  /// For any other side: copies the block's lines into panels [steps, Width].
  template <int Width>
  void pack(const Block& block, T* panels) const {
    vectorised<T>([=, *this](auto /*width*/) {
      constexpr std::int64_t ahead = 8;  // steps
      for (std::int64_t step = 0; step < block.steps; ++step) {
        const std::int64_t k = (block.first_step + step) * per_step;
        const Stored* from = data_ + k * depth_stride_ + block.first_line;
        for (std::int64_t next = 0; next < per_step && step + ahead < block.steps; ++next) {
          for (std::int64_t i = 0; i < block.lines; i += 64 / sizeof(Stored))
            __builtin_prefetch(from + (ahead * per_step + next) * depth_stride_ + i);
        }
        T* to = panels + step * Width;
        std::int64_t first = 0;
        for (; first + Width <= block.lines; first += Width)
          convert_step(from + first, k, Width, to + first * block.steps);
        if (first < block.lines)
          convert_step(from + first, k, block.lines - first, to + first * block.steps);
      }
    });
  }

 private:
  /// The step that starts at depth `k`, of `count` neighbouring lines.
  SHARDGRAD_INLINE void convert_step(const Stored* from, std::int64_t k, std::int64_t count,
                                     T* to) const {
    if constexpr (Pairs) {
      const bool has_partner = k + 1 < depth_;
      const Stored* partner = has_partner ? from + depth_stride_ : from;
      const std::uint32_t mask = has_partner ? ~0U : 0xFFFFU;
#pragma omp simd simdlen(16)
      for (std::int64_t i = 0; i < count; ++i)
        to[i] = detail::float_of((from[i].bits | std::uint32_t{partner[i].bits} << 16U) & mask);
    } else if constexpr (std::is_same_v<T, Stored>) {
      std::memcpy(to, from, count * sizeof(T));
    } else {
#pragma omp simd simdlen(8)
      for (std::int64_t i = 0; i < count; ++i) detail::convert(from[i], to[i]);
    }
  }

  const Stored* data_;
  std::int64_t line_stride_;
  std::int64_t depth_stride_;
  std::int64_t depth_;
};

}  // namespace shardgrad::kernels::cpu
