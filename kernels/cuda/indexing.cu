#include "shardgrad/kernels/cuda/sort.cuh"
#include "shardgrad/kernels/cuda/threads.cuh"

namespace shardgrad::kernels::cuda {
namespace {

struct Position {
  std::int64_t outer;
  std::int64_t j;
  std::int64_t inner;
};

/// An index of shape [outer, count, inner], perhaps expanded.
struct Index {
  const std::int64_t* places;
  Position sizes;
  Position strides;  // 0 where the size is 1

  explicit Index(const Array& array)
      : places(array.data<std::int64_t>()),
        sizes{array.size(0), array.size(1), array.size(2)},
        strides{sizes.outer == 1 ? 0 : array.stride(0), array.stride(1),
                sizes.inner == 1 ? 0 : array.stride(2)} {}

  /// Whether it names whole rows, as in an embedding.
  SHARDGRAD_INLINE bool by_rows() const { return strides.inner == 0; }
  SHARDGRAD_INLINE std::int64_t numel() const { return sizes.outer * sizes.j * sizes.inner; }
  SHARDGRAD_INLINE Position position(std::int64_t item) const {
    const std::int64_t row = item / sizes.inner;
    return {row / sizes.j, row % sizes.j, item % sizes.inner};
  }
  SHARDGRAD_INLINE std::int64_t operator[](Position at) const {
    return places[at.outer * strides.outer + at.j * strides.j + at.inner * strides.inner];
  }

  // A list is the index's entries along j, for one outer and one inner position. Along an expanded
  // dimension, all positions share one list.
  SHARDGRAD_INLINE std::int64_t lists_across() const { return by_rows() ? 1 : sizes.inner; }
  std::int64_t lists() const { return (strides.outer == 0 ? 1 : sizes.outer) * lists_across(); }
  SHARDGRAD_INLINE std::int64_t list_of(Position at) const {
    return (strides.outer == 0 ? 0 : at.outer) * lists_across() + (by_rows() ? 0 : at.inner);
  }
};

template <class Word>
__global__ void __launch_bounds__(block_size)
    gather(const Word* source, const Index index, const IndexCheck check, Word* out) {
  for_each_item(index.numel(), [&](std::int64_t item) {
    const Position at = index.position(item);
    const std::int64_t place = index[at];
    Word word{};
    if (check.passes(place))
      word = source[(at.outer * check.limit + place) * index.sizes.inner + at.inner];
    out[item] = word;
  });
}

__global__ void __launch_bounds__(block_size)
    rank_places(const Index index, std::int64_t count, Ranked* entries) {
  for_each_item(count, [&](std::int64_t item) {
    const std::int64_t list = item / index.sizes.j;
    const Position at{list / index.lists_across(), item % index.sizes.j,
                      list % index.lists_across()};
    entries[item] = {static_cast<std::uint64_t>(index[at]), at.j};
  });
}

/// Sorting has brought together the terms that go to the same place. The thread of the first such
/// term adds them all, in order, so no atomics are needed. The inner size of `index` counts packs.
template <class T, int Width>
__global__ void __launch_bounds__(block_size)
    add_runs(const Elements source, const Index index, const Ranked* sorted, const IndexCheck check,
             const Elements out) {
  constexpr int in_flight = Width == 1 ? 1 : 8;  // a frequent token has thousands of terms
  const std::int64_t count = index.sizes.j;
  for_each_item(index.numel(), [&](std::int64_t item) {
    const Position at = index.position(item);
    const Ranked* list = sorted + index.list_of(at) * count;
    const std::uint64_t key = list[at.j].key;
    const auto place = static_cast<std::int64_t>(key);
    if ((at.j > 0 && list[at.j - 1].key == key) || !check.passes(place)) return;

    const auto start_of = [&](std::int64_t row) {
      return (row * index.sizes.inner + at.inner) * Width;
    };
    const std::int64_t target = start_of(at.outer * check.limit + place);
    Pack<T, Width> total = load<T, Width>(out, target);
    int terms = in_flight;
    for (std::int64_t next = at.j; terms == in_flight; next += in_flight) {
      Ranked entries[in_flight];
      unrolled<in_flight>([&](int i) { entries[i] = list[next + i < count ? next + i : at.j]; });
      Fetched<T, Width> fetched[in_flight]{};
      terms = 0;
      unrolled<in_flight>([&](int i) {
        if (next + i >= count || entries[i].key != key) return;
        fetched[i] = fetch<T, Width>(source, start_of(at.outer * count + entries[i].place));
        ++terms;
      });
      unrolled<in_flight>([&](int i) {
        if (i >= terms) return;
        const Pack<T, Width> values = unpack(fetched[i], source.dtype);
        unrolled<Width>([&](int k) { total[k] += values[k]; });
      });
    }
    store(out, target, total);
  });
}

}  // namespace

void run(Gpu& gpu, const Gather& kernel) {
  if (kernel.index.numel() == 0) return;
  Index index(kernel.index);
  const Elements source = elements_of(kernel.source);
  const Elements out = elements_of(kernel.out);
  const IndexCheck check{gpu.index_fault(), kernel.op, kernel.source.size(1)};
  const auto move = [&]<class Word>(Word) {
    enqueue(gpu, gather<Word>, grid_for(gpu, index.numel()), source.as<Word>(), index, check,
            out.as<Word>());
  };
  const std::int64_t size = element_size(out.dtype);
  const std::int64_t per_vector = sizeof(uint4) / size;
  if (index.by_rows() && index.sizes.inner % per_vector == 0 && is_aligned(source) &&
      is_aligned(out)) {
    index.sizes.inner /= per_vector;
    return move(uint4{});
  }
  if (size == 1) return move(std::uint8_t{});
  if (size == 2) return move(std::uint16_t{});
  size == 4 ? move(std::uint32_t{}) : move(std::uint64_t{});
}

void run(Gpu& gpu, const ScatterAdd& kernel) {
  if (kernel.index.numel() == 0) return;
  Index index(kernel.index);
  RankedLists lists(index.lists(), index.sizes.j, kernel.out.device());
  const std::int64_t entries = index.lists() * index.sizes.j;
  enqueue(gpu, rank_places, grid_for(gpu, entries), index, entries, lists.data());
  lists.sort(gpu);

  const Elements source = elements_of(kernel.source);
  const Elements out = elements_of(kernel.out);
  const IndexCheck check{gpu.index_fault(), kernel.op, kernel.out.size(1)};
  const bool is_wide = index.by_rows() && index.sizes.inner % wide == 0 && allow_wide(source, out);
  with_packs(out.dtype, is_wide, [&]<class T, int Width>() {
    index.sizes.inner /= Width;
    enqueue(gpu, add_runs<T, Width>, grid_for(gpu, index.numel()), source, index, lists.data(),
            check, out);
  });
}

}  // namespace shardgrad::kernels::cuda
