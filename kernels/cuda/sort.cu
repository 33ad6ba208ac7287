#include <limits>
#include <utility>

#include "shardgrad/kernels/cuda/sort.cuh"
#include "shardgrad/kernels/cuda/threads.cuh"

// A merge sort in which every entry finds its own place by bisection, and top-k on it.
namespace shardgrad::kernels::cuda {
namespace {

constexpr int tile = 1024;  // two copies fill 32 KB of shared memory

/// Moves entry i to its place in the merger of its sorted run with the neighbouring one.
template <class Index>
__device__ __forceinline__ void merge_entry(const Ranked* from, Ranked* to, Index length, Index run,
                                            Index i) {
  const Ranked entry = from[i];
  const Index own = i & -run;
  const Index other = own ^ run;
  Index low = other;
  for (Index high = other + run < length ? other + run : length; low < high;) {
    const Index middle = (low + high) / 2;
    if (from[middle] < entry) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  to[(own & ~run) + (i - own) + (low - other)] = entry;
}

__global__ void __launch_bounds__(row_block_size)
    sort_tiles(Ranked* entries, std::int64_t length, std::int64_t tiles) {
  __shared__ Ranked copies[2][tile];
  const std::int64_t tiles_per_list = ceil_div(length, tile);
  for (std::int64_t task = blockIdx.x; task < tiles; task += gridDim.x) {
    const std::int64_t first = task % tiles_per_list * tile;
    const int count = length - first < tile ? length - first : tile;
    Ranked* part = entries + task / tiles_per_list * length + first;
    for (int i = threadIdx.x; i < count; i += blockDim.x) copies[0][i] = part[i];
    __syncthreads();
    int current = 0;
    for (int run = 1; run < count; run *= 2, current ^= 1) {
      for (int i = threadIdx.x; i < count; i += blockDim.x)
        merge_entry(copies[current], copies[current ^ 1], count, run, i);
      __syncthreads();
    }
    // No barrier follows, because a thread next overwrites only what it reads here.
    for (int i = threadIdx.x; i < count; i += blockDim.x) part[i] = copies[current][i];
  }
}

__global__ void __launch_bounds__(block_size)
    merge_runs(const Ranked* from, Ranked* to, std::int64_t length, std::int64_t run,
               std::int64_t count) {
  for_each_item(count, [&](std::int64_t item) {
    const std::int64_t i = item % length;
    merge_entry(from + (item - i), to + (item - i), length, run, i);
  });
}

constexpr std::uint64_t last_key = std::numeric_limits<std::uint64_t>::max();

/// Turns values into keys, of which the smallest is the best.
struct Contest {
  Elements x;
  std::int64_t n;
  bool largest;
  bool nan_wins;

  __device__ __forceinline__ std::uint64_t key(std::int64_t index) const {
    constexpr std::uint64_t sign = std::uint64_t{1} << 63U;
    std::uint64_t rising = 0;
    if (is_floating_point(x.dtype)) {
      const auto value = read<double>(x, index);
      if (value != value) return largest || nan_wins ? 0 : last_key;
      const auto bits = std::bit_cast<std::uint64_t>(value);
      rising = value < 0 ? ~bits : bits | sign;  // both zeros get one key
    } else {
      rising = static_cast<std::uint64_t>(read<std::int64_t>(x, index)) ^ sign;
    }
    return largest ? ~rising : rising;
  }
};

__global__ void __launch_bounds__(row_block_size)
    find_best(const Contest contest, std::int64_t rows, std::int64_t* indices) {
  for (std::int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    Ranked best{last_key, contest.n};
    for (std::int64_t i = threadIdx.x; i < contest.n; i += blockDim.x) {
      const Ranked entry{contest.key(row * contest.n + i), i};
      if (entry < best) best = entry;
    }
    const std::uint64_t key = block_reduce(best.key, functor::Minimum{});
    const std::int64_t place =
        block_reduce(best.key == key ? best.place : contest.n, functor::Minimum{});
    if (threadIdx.x == 0) indices[row] = place;
  }
}

__global__ void __launch_bounds__(block_size)
    rank_values(const Contest contest, std::int64_t first, std::int64_t count, Ranked* entries) {
  for_each_item(count,
                [&](std::int64_t i) { entries[i] = {contest.key(first + i), i % contest.n}; });
}

__global__ void __launch_bounds__(block_size)
    take_first(const Ranked* entries, std::int64_t n, std::int64_t k, std::int64_t count,
               std::int64_t* indices) {
  for_each_item(count, [&](std::int64_t i) { indices[i] = entries[i / k * n + i % k].place; });
}

}  // namespace

void RankedLists::sort(Gpu& gpu) {
  const std::int64_t length = memory_.size(1);
  const std::int64_t count = memory_.size(0) * length;
  if (count == 0 || length == 1) return;
  const std::int64_t tiles = memory_.size(0) * ceil_div(length, tile);
  enqueue(gpu, sort_tiles, {blocks_for(gpu, tiles), threads_for(length, row_block_size)}, data(),
          length, tiles);
  if (length <= tile) return;
  RankedLists merged(memory_.size(0), length, memory_.device());
  for (std::int64_t run = tile; run < length; run *= 2) {
    enqueue(gpu, merge_runs, grid_for(gpu, count), data(), merged.data(), length, run, count);
    std::swap(memory_, merged.memory_);
  }
}

void run(Gpu& gpu, const TopK& kernel) {
  if (kernel.indices.numel() == 0) return;
  const std::int64_t rows = kernel.x.size(0);
  const std::int64_t n = kernel.x.size(1);
  const std::int64_t k = kernel.indices.size(1);
  auto* indices = kernel.indices.data<std::int64_t>();
  const Contest contest{elements_of(kernel.x), n, kernel.largest, kernel.nan_wins};
  if (k == 1) {
    const Grid grid{blocks_for(gpu, rows), threads_for(ceil_div(n, 4), row_block_size)};
    return enqueue(gpu, find_best, grid, contest, rows, indices);
  }
  // Sorting takes 32 bytes an element, so rows go in batches that need about 128 MB.
  const std::int64_t batch = ceil_div(1 << 22, n);
  for (std::int64_t row = 0; row < rows; row += batch) {
    const std::int64_t count = std::min(batch, rows - row);
    RankedLists lists(count, n, kernel.x.device());
    enqueue(gpu, rank_values, grid_for(gpu, count * n), contest, row * n, count * n, lists.data());
    lists.sort(gpu);
    enqueue(gpu, take_first, grid_for(gpu, count * k), lists.data(), n, k, count * k,
            indices + row * k);
  }
}

}  // namespace shardgrad::kernels::cuda
