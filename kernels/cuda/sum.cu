#include <bit>

#include "shardgrad/kernels/cuda/threads.cuh"

// Sums an array [outer, n, inner] over n, in three stages. Each thread adds a few terms in
// registers (`sum_terms`). A team of threads adds its members' totals in shared memory
// (`sum_chunks`). If n is too long for one team, `run` calls itself on the teams' totals.
//
// The order of the additions depends only on the array, so results repeat from run to run. The
// additions form a tree, so the rounding error grows only with the logarithm of n.
namespace shardgrad::kernels::cuda {
namespace {

// How many terms one thread adds. A small array's time goes into waiting for memory, so each thread
// gets fewer terms, and more threads wait at the same time.
constexpr int most_terms = 32;
constexpr int fewest_terms = 8;
constexpr std::int64_t small_array = 1 << 22;

/// One launch, which cuts the n terms of [outer, n, inner] into chunks and sums each chunk, giving
/// [outer, chunks, inner]. The threads work in teams of `down` by `across`, both powers of two. A
/// pack is the neighbouring elements that a thread loads at once.
struct ChunkSums {
  Elements x;
  Elements out;
  bool accumulate;
  std::int64_t n;
  std::int64_t inner;
  int across;  // a team's threads along `inner`, each with its own pack of columns
  int down;    // a team's threads along n, which share the terms of one chunk
  int terms;   // for each thread, so a chunk has down * terms
  std::int64_t chunks;
  std::int64_t strips;  // how many teams side by side cover `inner`
  std::int64_t teams;
};

/// One thread's sum of `terms` packs that lie `step` elements apart. It starts up to `in_flight`
/// loads before it uses the first, so that their waits for memory overlap.
template <class T, int Width>
__device__ __forceinline__ Pack<T, Width> sum_terms(Elements x, std::int64_t index,
                                                    std::int64_t step, int terms) {
  constexpr int in_flight = Width == 1 ? 1 : 4;
  Pack<T, Width> total{};
#pragma unroll 1
  for (int term = 0; term < terms; term += in_flight) {
    Fetched<T, Width> fetched[in_flight]{};  // zero bits mean 0 in every dtype
    unrolled<in_flight>([&](int i) {
      if (term + i < terms) fetched[i] = fetch<T, Width>(x, index + (term + i) * step);
    });
    unrolled<in_flight>([&](int i) {
      const Pack<T, Width> values = unpack(fetched[i], x.dtype);
      unrolled<Width>([&](int k) { total[k] += values[k]; });
    });
  }
  return total;
}

template <class T, int Width>
__global__ void __launch_bounds__(block_size) sum_chunks(const ChunkSums job) {
  __shared__ T totals[Width][block_size];
  const int thread = threadIdx.x;
  const int team_size = job.across * job.down;
  const int level = thread % team_size / job.across;  // this thread's row in its team
  const std::int64_t teams_per_block = blockDim.x / team_size;
  for (std::int64_t first_team = blockIdx.x * teams_per_block; first_team < job.teams;
       first_team += gridDim.x * teams_per_block) {
    const std::int64_t team = first_team + thread / team_size;
    const std::int64_t row = team / job.strips;
    const std::int64_t column = (team % job.strips * job.across + thread % job.across) * Width;
    const std::int64_t first = row % job.chunks * job.down * job.terms + level;
    const bool active = team < job.teams && column < job.inner;
    const std::int64_t left = active ? ceil_div(job.n - first, job.down) : 0;
    Pack<T, Width> total =
        sum_terms<T, Width>(job.x, (row / job.chunks * job.n + first) * job.inner + column,
                            job.down * job.inner, left < job.terms ? left : job.terms);

    // In each round, the upper half of the remaining levels hands its sums to the lower half. No
    // thread writes its slot twice, so a round needs one barrier, between the writes and reads.
    for (int half = job.down / 2; half > 0; half /= 2) {
      if (level >= half && level < 2 * half)
        unrolled<Width>([&](int k) { totals[k][thread] = total[k]; });
      __syncthreads();
      if (level < half)
        unrolled<Width>([&](int k) { total[k] += totals[k][thread + half * job.across]; });
    }
    // The next pass of the outer loop writes the slots again, so all reads must be over.
    if (job.down > 1) __syncthreads();

    if (!active || level != 0) continue;
    const std::int64_t place = row * job.inner + column;
    if (job.accumulate) {
      const Pack<T, Width> old = load<T, Width>(job.out, place);
      unrolled<Width>([&](int k) { total[k] += old[k]; });
    }
    store(job.out, place, total);
  }
}

int power_of_two_for(std::int64_t count, int most) {
  return static_cast<int>(std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(count, most)));
}

}  // namespace

void run(Gpu& gpu, const Sum& kernel) {
  const Array& x = kernel.x;
  const Array& out = kernel.out.array;
  if (out.numel() == 0) return;
  const std::int64_t outer = x.size(0);
  ChunkSums job{elements_of(x), elements_of(out), kernel.out.accumulate, x.size(1), x.size(2)};
  const DType dtype = detail::compute_type(std::max(x.dtype(), out.dtype()));
  bool is_wide = dtype == float32 && allow_wide(job.x, job.out);

  // To use wide loads on one long row, treat it as a matrix of `wide` columns. The next launch adds
  // up the columns' sums.
  const bool folded =
      is_wide && job.inner == 1 && job.n % wide == 0 && job.n > block_size * most_terms;
  if (folded) {
    job.n /= wide;
    job.inner = wide;
  }
  is_wide = is_wide && job.inner % wide == 0;

  // A team is wide enough to read whole cache lines, and as deep as a block allows.
  const std::int64_t packs = is_wide ? job.inner / wide : job.inner;
  job.across = power_of_two_for(packs, is_wide ? 8 : warp_size);
  job.down = power_of_two_for(ceil_div(job.n, 4), block_size / job.across);
  job.terms = x.numel() < small_array && job.n > job.down * most_terms ? fewest_terms : most_terms;
  job.chunks = std::max<std::int64_t>(ceil_div(job.n, job.down * job.terms), 1);
  job.strips = ceil_div(packs, job.across);
  job.teams = outer * job.chunks * job.strips;

  Array partial;
  if (folded || job.chunks > 1) {
    partial = Array({outer, job.chunks * (folded ? wide : 1), x.size(2)}, dtype, x.device());
    job.out = elements_of(partial);
    job.accumulate = false;
  }
  with_packs(dtype, is_wide, [&]<class T, int Width>() {
    enqueue(gpu, sum_chunks<T, Width>, grid_for(gpu, job.teams * job.across * job.down), job);
  });
  if (partial.defined()) run(gpu, Sum{partial, kernel.out});
}

}  // namespace shardgrad::kernels::cuda
