#include <vector>

#include "shardgrad/kernels/adam_step.h"
#include "shardgrad/kernels/cuda/threads.cuh"
#include "shardgrad/kernels/square_bins.h"

// Kernels over many tensors at once. The table of tensors is passed as a kernel parameter, which
// needs no upload, and each block takes one chunk of one tensor.
namespace shardgrad::kernels::cuda {
namespace {

constexpr std::int64_t chunk = 4 * wide * block_size;

struct Span {
  Elements elements;
  std::int64_t count;
  bool is_wide;
  DType computed_in;
};

Span span_of(const Array& array) {
  return {elements_of(array), array.numel(), allow_wide(elements_of(array)),
          detail::compute_type(array.dtype())};
}

/// Even an empty tensor gets a chunk, so that a block counts its skipped steps in Adam.
std::int64_t chunks_of(const Span& span) {
  return std::max<std::int64_t>(ceil_div(span.count, chunk), 1);
}

/// `Entry` is a `Span`, or is derived from it.
template <class Entry>
struct Table {
  // Every card allows 4 KB of kernel parameters. The table leaves some for the other parameters.
  static constexpr int capacity = 3900 / (sizeof(Entry) + sizeof(unsigned));
  Entry entries[capacity];
  unsigned first_block[capacity];
  int size;

  struct Chunk {
    const Entry& entry;
    std::int64_t begin;

    template <class T, class Body>
    __device__ __forceinline__ void for_each_pack(Body body) const {
      const std::int64_t end = begin + chunk < entry.count ? begin + chunk : entry.count;
      sweep<T>(entry.elements, begin, end, entry.is_wide, body);
    }
  };

  __device__ __forceinline__ Chunk chunk_of_block() const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_block[middle] <= blockIdx.x) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return {entries[low], (blockIdx.x - first_block[low]) * chunk};
  }
};

/// Calls `body.template operator()<T>(table, grid)` on tables of one compute type each.
template <class Entry, class Body>
void for_each_table(const std::vector<Entry>& entries, const Body& body) {
  for (const DType dtype : {float32, float64}) {
    Table<Entry> table{};
    unsigned blocks = 0;
    std::int64_t longest = 0;
    const auto flush = [&] {
      if (table.size == 0) return;
      const Grid grid{blocks, threads_for(longest)};
      with_real(dtype, [&]<class T>() { body.template operator()<T>(table, grid); });
      table.size = 0;
      blocks = 0;
    };
    for (const Entry& entry : entries) {
      if (entry.computed_in != dtype) continue;
      table.entries[table.size] = entry;
      table.first_block[table.size++] = blocks;
      blocks += chunks_of(entry);
      longest = std::max(longest, entry.count);
      if (table.size == table.capacity) flush();
    }
    flush();
  }
}

std::vector<Span> spans_of(std::span<const Array> arrays) {
  std::vector<Span> spans;
  for (const Array& array : arrays) {
    if (array.numel() > 0) spans.push_back(span_of(array));
  }
  return spans;
}

/// Sums in doubles, because the square of a float can overflow a float.
template <class T>
__global__ void __launch_bounds__(block_size)
    sum_squares(const __grid_constant__ Table<Span> table, double* by_block) {
  double total = 0;
  table.chunk_of_block().template for_each_pack<T>([&]<int Width>(std::int64_t, Pack<T, Width> x) {
    unrolled<Width>([&](int k) { total += static_cast<double>(x[k]) * x[k]; });
  });
  total = block_sum(total);
  if (threadIdx.x == 0) by_block[blockIdx.x] = total;
}

using Bin = unsigned long long;  // what atomicAdd takes

/// Sums of integers are the same in any order, so here atomics do no harm.
__global__ void __launch_bounds__(block_size)
    bin_squares(const __grid_constant__ Table<Span> table, Bin* all_bins) {
  __shared__ Bin bins[SquareBins::count];
  for (unsigned bin = threadIdx.x; bin < SquareBins::count; bin += blockDim.x) bins[bin] = 0;
  __syncthreads();
  const auto part = table.chunk_of_block();
  const Span& span = part.entry;
  constexpr std::int64_t group = SquareBins::group;
  for (std::int64_t first = part.begin + threadIdx.x * group;
       first < part.begin + chunk && first < span.count; first += blockDim.x * group) {
    const SquareBins::Term term =
        SquareBins::term_of(span.count - first < group ? span.count - first : group,
                            [&](int i) { return read<double>(span.elements, first + i); });
    atomicAdd(&bins[term.bin], Bin{term.units});
  }
  __syncthreads();
  for (unsigned bin = threadIdx.x; bin < SquareBins::count; bin += blockDim.x) {
    if (bins[bin] != 0) atomicAdd(&all_bins[bin], bins[bin]);
  }
}

template <class T>
__global__ void __launch_bounds__(block_size)
    scale(const __grid_constant__ Table<Span> table, const double* factor) {
  if (*factor == 1) return;
  const auto by = static_cast<T>(*factor);
  const auto part = table.chunk_of_block();
  part.template for_each_pack<T>([&]<int Width>(std::int64_t index, Pack<T, Width> x) {
    unrolled<Width>([&](int k) { x[k] *= by; });
    store(part.entry.elements, index, x);
  });
}

/// One tensor's part in an update. The inherited `Span` is its gradient.
struct AdamEntry : Span {
  Elements value;
  std::byte* mean;
  std::byte* square;
  std::int64_t step;
  std::int64_t* skipped;
  Elements rounded;  // optional
};

template <class T>
__global__ void __launch_bounds__(block_size) adam(const __grid_constant__ Table<AdamEntry> table,
                                                   const AdamSettings settings, const bool* skip) {
  const auto part = table.chunk_of_block();
  const AdamEntry& entry = part.entry;
  if (skip != nullptr && *skip) {
    if (part.begin == 0 && threadIdx.x == 0 && entry.skipped != nullptr) ++*entry.skipped;
    return;
  }
  __shared__ AdamStep<T> shared_step;  // its powers, in double, are too slow for every thread
  if (threadIdx.x == 0)
    shared_step = settings.at<T>(entry.step - (entry.skipped != nullptr ? *entry.skipped : 0));
  __syncthreads();
  const AdamStep<T> step = shared_step;
  const Elements means{entry.mean, dtype_of<T>};
  const Elements squares{entry.square, dtype_of<T>};
  part.template for_each_pack<T>([&]<int Width>(std::int64_t index, Pack<T, Width> grad) {
    Pack<T, Width> mean = load<T, Width>(means, index);
    Pack<T, Width> square = load<T, Width>(squares, index);
    Pack<T, Width> value = load<T, Width>(entry.value, index);
    unrolled<Width>([&](int k) { step(value[k], grad[k], mean[k], square[k]); });
    store(means, index, mean);
    store(squares, index, square);
    store(entry.value, index, value);
    if (entry.rounded) store(entry.rounded, index, value);
  });
}

}  // namespace

void run(Gpu& gpu, const SumOfSquares& kernel) {
  const std::vector<Span> spans = spans_of(kernel.arrays);
  std::int64_t blocks = 0;
  for (const Span& span : spans) blocks += chunks_of(span);
  if (blocks == 0) return;
  const Array by_block({1, blocks, 1}, float64, kernel.total.device());
  auto* next = by_block.data<double>();
  for_each_table(spans, [&]<class T>(const Table<Span>& table, Grid grid) {
    enqueue(gpu, sum_squares<T>, grid, table, next);
    next += grid.blocks.x;
  });
  run(gpu, Sum{by_block, {kernel.total, true}});
}

void run(Gpu& gpu, const BinSquares& kernel) {
  for_each_table(spans_of(kernel.arrays), [&]<class T>(const Table<Span>& table, Grid grid) {
    enqueue(gpu, bin_squares, grid, table, elements_of(kernel.bins).as<Bin>());
  });
}

void run(Gpu& gpu, const Scale& kernel) {
  for_each_table(spans_of(kernel.arrays), [&]<class T>(const Table<Span>& table, Grid grid) {
    enqueue(gpu, scale<T>, grid, table, kernel.factor.data<double>());
  });
}

void run(Gpu& gpu, const Adam& kernel) {
  const bool* skip = elements_of(kernel.skip).as<bool>();
  std::vector<AdamEntry> entries;
  for (const Adam::Slot& slot : kernel.slots) {
    if (slot.value.numel() == 0 && skip == nullptr) continue;
    const Elements mean = elements_of(slot.mean);
    const Elements square = elements_of(slot.square);
    AdamEntry entry{span_of(slot.grad),
                    elements_of(slot.value),
                    mean.data,
                    square.data,
                    slot.step,
                    elements_of(slot.skipped).as<std::int64_t>(),
                    elements_of(slot.rounded)};
    entry.is_wide = entry.is_wide && allow_wide(entry.value, mean, square, entry.rounded);
    entry.computed_in = mean.dtype;
    entries.push_back(entry);
  }
  for_each_table(entries, [&]<class T>(const Table<AdamEntry>& table, Grid grid) {
    enqueue(gpu, adam<T>, grid, table, AdamSettings(kernel), skip);
  });
}

}  // namespace shardgrad::kernels::cuda
