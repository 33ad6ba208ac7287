#include <algorithm>
#include <array>
#include <cstring>

#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"

namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t column_block = 256;

/// Calls `move(listed, indexed, n)` for runs of n elements: their offset in the array shaped like
/// the index, and in the array of `limit` rows that it points into. Threads take different columns,
/// so each element is reached in the order of the index.
void for_each_run(const char* op, const Array& index, std::int64_t limit, const auto& move) {
  const std::int64_t count = index.size(1);
  const std::int64_t inner = index.size(2);
  const std::int64_t columns = ceil_div(inner, column_block);
  const auto* places = index.data<std::int64_t>();
  parallel_for(
      index.size(0) * columns, count * std::min(inner, column_block),
      [&](std::int64_t begin, std::int64_t end) {
        for (std::int64_t task = begin; task < end; ++task) {
          const std::int64_t outer = task / columns;
          const std::int64_t first = task % columns * column_block;
          const std::int64_t last = std::min(first + column_block, inner);
          const std::int64_t run =
              index.stride(2) == 0 ? last - first : 1;  // whole rows, as in an embedding
          for (std::int64_t j = 0; j < count; ++j) {
            for (std::int64_t i = first; i < last; i += run) {
              const std::int64_t place =
                  places[outer * index.stride(0) + j * index.stride(1) + i * index.stride(2)];
              detail::check(place >= 0 && place < limit, "{}: index {} is out of range for size {}",
                            op, place, limit);
              move((outer * count + j) * inner + i, (outer * limit + place) * inner + i, run);
            }
          }
        }
      });
}

}  // namespace

void run(const Gather& kernel) {
  const Strand source(kernel.source);
  const Strand out(kernel.out);
  for_each_run(
      kernel.op, kernel.index, kernel.source.size(1), [&](auto listed, auto indexed, auto n) {
        std::memcpy((out + listed).data, (source + indexed).data, n * element_size(out.dtype));
      });
}

void run(const ScatterAdd& kernel) {
  const Strand source(kernel.source);
  const Strand out(kernel.out);
  with_compute_type(out.dtype, [&]<class T>() {
    for_each_run(kernel.op, kernel.index, kernel.out.size(1),
                 [&](auto listed, auto indexed, auto n) {
                   std::array<T, column_block> buffer;
                   store(load(source + listed, n, buffer.data()), n, out + indexed, true);
                 });
  });
}

}  // namespace shardgrad::kernels::cpu
