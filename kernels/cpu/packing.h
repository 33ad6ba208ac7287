#pragma once

#include <cstring>

#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/tile_product.h"

namespace shardgrad::kernels::cpu {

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

  /// If it `runs_along_depth`: the lines where they lie, or else converted into `buffer`.
  Lines read(const Block& block, T* buffer) const {
    const Stored* from = data_ + block.first_line * line_stride_ + block.first_step * per_step;
    const std::int64_t count = std::min(block.steps * per_step, depth_ - block.first_step * per_step);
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

  /// Otherwise: copies them into panels [steps, Width]. A block has at most `MostLines`.
  template <int Width, int MostLines>
  void pack(const Block& block, T* panels) const {
    vectorised<T>([=, *this](auto /*width*/) {
      constexpr std::int64_t ahead = 8;  // steps; they are too far apart for the hardware to guess
      alignas(64) std::array<T, MostLines> converted;
      for (std::int64_t step = 0; step < block.steps; ++step) {
        const std::int64_t k = (block.first_step + step) * per_step;
        const Stored* from = data_ + k * depth_stride_ + block.first_line;
        for (std::int64_t next = 0; next < per_step && step + ahead < block.steps; ++next) {
          for (std::int64_t i = 0; i < block.lines; i += 64 / sizeof(Stored))
            __builtin_prefetch(from + (ahead * per_step + next) * depth_stride_ + i);
        }
        const T* values = across(from, k, block.lines, converted.data());
        T* to = panels + step * Width;
        std::int64_t first = 0;
        for (; first + Width <= block.lines; first += Width)
          std::memcpy(to + first * block.steps, values + first, Width * sizeof(T));
        for (std::int64_t i = first; i < block.lines; ++i) to[first * block.steps + i - first] = values[i];
      }
    });
  }

 private:
  /// One step of `count` neighbouring lines.
  SHARDGRAD_INLINE const T* across(const Stored* from, std::int64_t k, std::int64_t count,
                                   T* buffer) const {
    if constexpr (std::is_same_v<T, Stored>) {
      return from;
    } else if constexpr (Pairs) {
      const bool has_partner = k + 1 < depth_;
      const Stored* partner = has_partner ? from + depth_stride_ : from;
      const std::uint32_t mask = has_partner ? ~0U : 0xFFFFU;
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i)
        buffer[i] = detail::float_of((from[i].bits | std::uint32_t{partner[i].bits} << 16U) & mask);
    } else {
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i) detail::convert(from[i], buffer[i]);
    }
    return buffer;
  }

  const Stored* data_;
  std::int64_t line_stride_;
  std::int64_t depth_stride_;
  std::int64_t depth_;
};

}  // namespace shardgrad::kernels::cpu
