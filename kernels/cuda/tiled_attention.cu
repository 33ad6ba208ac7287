#include <limits>

#include "shardgrad/kernels/cuda/tiles.cuh"

// Attention by tiles, as in FlashAttention: the full matrix of scores is never stored. Forward
// keeps a running softmax, and backward recomputes each tile of scores. One block owns each tile of
// a result, so nothing needs atomics; the price is that backward goes over the scores twice, once
// by query and once by key.
//
// Read `attend`, the forward kernel, first, and then `recompute` and the two kernels that call it.
// The products of tiles are in tiles.cuh; a patch is the small square of a tile that one thread
// keeps in its registers.
namespace shardgrad::kernels::cuda {
namespace {

// Two blocks share a multiprocessor, so that one computes while the other loads. That leaves each
// thread 128 registers.
constexpr int resident_blocks = 2;

/// An array of [batch, heads, positions, features].
struct Heads {
  Elements elements;
  std::int64_t strides[4] = {};
  int heads = 0;
  int positions = 0;
  int features = 0;
  bool is_wide = false;

  explicit Heads(const Array& array) : elements(elements_of(array)) {
    if (!array.defined()) return;
    detail::check(std::ranges::max(array.shape()) < 1 << 30,
                  "scaled_dot_product_attention: sizes must be below 2^30 on a GPU, got {}",
                  array.shape());
    std::ranges::copy(array.strides(), strides);
    heads = static_cast<int>(array.size(1));
    positions = static_cast<int>(array.size(2));
    features = static_cast<int>(array.size(3));
    is_wide = allow_wide(elements) && strides[3] == 1 && features % wide == 0;
    for (int dim = 0; dim < 3; ++dim)
      is_wide = is_wide && (array.size(dim) == 1 || strides[dim] % wide == 0);
  }

  /// Up to `most` positions of one head, from `first` on.
  __device__ __forceinline__ Matrix rows(int batch, int head, int first, int most) const {
    return {elements,   batch * strides[0] + head * strides[1] + first * strides[2], strides[2],
            strides[3], positions - first < most ? positions - first : most,         features,
            is_wide};
  }
};

/// Where the tile of a result that one block owns begins.
struct Corner {
  int batch;
  int head;
  int position;
  int feature;
};

/// The grid of a kernel: one block for each tile of positions and features of its result. A result
/// without features still gets blocks, because forward must write the statistics.
template <class T>
struct Tasks {
  static constexpr int side = Tiles<T>::side;
  int heads;
  int position_tiles;
  int feature_tiles;

  SHARDGRAD_INLINE Tasks(const Heads& result, int features)
      : heads(result.heads),
        position_tiles((result.positions + side - 1) / side),
        feature_tiles(features == 0 ? 1 : (features + side - 1) / side) {}

  template <class Kernel, class... Arguments>
  void launch(Gpu& gpu, std::int64_t batch, Kernel kernel, const Arguments&... arguments) const {
    const std::int64_t blocks = batch * heads * position_tiles * feature_tiles;
    detail::check(blocks <= std::numeric_limits<int>::max(),
                  "scaled_dot_product_attention: {} tiles are too many for a GPU", blocks);
    if (blocks > 0)
      enqueue(gpu, kernel, {static_cast<unsigned>(blocks), block_size}, *this, arguments...);
  }

  /// The calling block's tile. Under a causal mask, late queries and early keys take longest and
  /// should start first, so the kernels that go by query pass `last_first`.
  __device__ __forceinline__ Corner of_block(bool last_first) const {
    const int tile = blockIdx.x / feature_tiles % position_tiles;
    const int head = blockIdx.x / feature_tiles / position_tiles;
    return {head / heads, head % heads, (last_first ? position_tiles - 1 - tile : tile) * side,
            static_cast<int>(blockIdx.x % feature_tiles) * side};
  }
};

/// A thread's patch of the scores. Its rows are queries, or keys with `ByKey`.
template <class T, bool ByKey>
struct ScorePatch {
  int batch;
  int head;
  int first_query;
  int first_key;

  __device__ __forceinline__ ScorePatch(int batch, int head, int tile_query, int tile_key)
      : batch(batch),
        head(head),
        first_query(tile_query + (ByKey ? Tiles<T>::patch_column() : Tiles<T>::patch_row())),
        first_key(tile_key + (ByKey ? Tiles<T>::patch_row() : Tiles<T>::patch_column())) {}

  /// The element for this patch's q-th query and k-th key.
  static __device__ __forceinline__ T& at(typename Tiles<T>::Patch& patch, int q, int k) {
    return ByKey ? patch[k][q] : patch[q][k];
  }
};

template <class T>
struct Problem {
  static constexpr int side = Tiles<T>::side;
  static constexpr int span = Tiles<T>::span;
  using Patch = typename Tiles<T>::Patch;

  Heads query;
  Heads key;
  Heads value;
  Heads mask;
  Heads out;
  T* stats;   // for each query: its highest score, and 1 / the sum of its exponentials
  int group;  // query heads for each key head
  T scale;
  bool causal;
  bool drops;
  float keep;  // the probability that dropout keeps a score
  T boost;     // 1 / keep
  ScoreNumbers random;

  explicit Problem(const AttentionProblem& problem)
      : query(problem.query),
        key(problem.key),
        value(problem.value),
        mask(problem.mask),
        out(problem.out),
        stats(problem.stats.data<T>()),
        group(query.heads / std::max(key.heads, 1)),
        scale(static_cast<T>(problem.scale)),
        causal(problem.causal),
        drops(problem.dropout > 0),
        keep(static_cast<float>(1 - problem.dropout)),
        boost(static_cast<T>(1 / (1 - problem.dropout))),
        random(problem.random) {}

  __device__ __forceinline__ std::int64_t number_of(int batch, int head, int position) const {
    return (std::int64_t{batch} * query.heads + head) * query.positions + position;
  }

  /// How many keys the tile of queries from `first` on can see.
  __device__ __forceinline__ int visible_keys(int first) const {
    const int end = first + side < query.positions ? first + side : query.positions;
    return causal && end < key.positions ? end : key.positions;
  }

  /// Turns products into scores, with -infinity for what is hidden or does not exist.
  template <bool ByKey>
  __device__ __forceinline__ void score(ScorePatch<T, ByKey> where, Patch& products) const {
    const Matrix added = mask.rows(where.batch, where.head, 0, 0);
    Tiles<T>::for_each([&](int q, int k) {
      const int row = where.first_query + q;
      const int column = where.first_key + k;
      T& element = where.at(products, q, k);
      if (row >= query.positions || column >= key.positions || (causal && column > row)) {
        element = -std::numeric_limits<T>::infinity();
        return;
      }
      // Backward subtracts the peak that forward saved, so both must compute exactly the same
      // score. An explicit fma rounds alike in every kernel.
      element = std::fma(element, scale,
                         mask.elements ? read<T>(mask.elements, added.index(row, column)) : T{0});
    });
  }

  /// Which scores of the patch dropout keeps: bit q * span + k is for query q and key k.
  /// Neighbouring keys share one block of four random words from Philox.
  template <bool ByKey>
  __device__ __forceinline__ unsigned kept(ScorePatch<T, ByKey> where) const {
    unsigned bits = 0;
    if (!drops) return bits;
    detail::RandomBlock block{};
#pragma unroll 1
    for (int bit = 0; bit < span * span; ++bit) {
      const std::uint64_t number = random.at(
          where.batch, where.head, where.first_query + bit / span, where.first_key + bit % span);
      if (bit % span == 0 || number % 4 == 0) block = detail::philox(random.first.key, number / 4);
      std::uint32_t word = 0;
      unrolled<4>([&](unsigned i) { word = number % 4 == i ? block.word[i] : word; });
      bits |= (detail::unit_interval(word) < keep ? 1U : 0U) << bit;
    }
    return bits;
  }

  __device__ __forceinline__ T dropout_factor(unsigned kept_bits, int q, int k) const {
    if (!drops) return 1;
    return (kept_bits >> (q * span + k) & 1U) != 0 ? boost : 0;
  }
};

/// The online softmax: a block takes its tile of queries through the keys, one tile at a time. For
/// each query, `peaks` has the highest score so far, `sums` adds up exp(score - peak), and `out`
/// adds up the values weighted by those exponentials. When a peak rises, both sums are multiplied
/// by `decay`, which is exp(old peak - new peak). The division by the sum comes last.
template <class T>
__global__ void __launch_bounds__(block_size, resident_blocks)
    attend(const Tasks<T> tasks, const __grid_constant__ Problem<T> problem) {
  using Tile = Tiles<T>;
  __shared__ Tile tiles;
  const Corner own = tasks.of_block(true);
  const int key_head = own.head / problem.group;
  const Matrix queries = problem.query.rows(own.batch, own.head, own.position, Tile::side);

  typename Tile::Patch out{};
  Pack<T, Tile::span> sums{};  // over this thread's keys
  Pack<T, Tile::span> peaks;   // they start finite, so that a fully masked row gives 0, not NaN
  unrolled<Tile::span>([&](int q) { peaks[q] = std::numeric_limits<T>::lowest(); });

  const int visible = problem.visible_keys(own.position);
  for (int first = 0; first < visible; first += Tile::side) {
    const int count = visible - first < Tile::side ? visible - first : Tile::side;
    const ScorePatch<T, false> where(own.batch, own.head, own.position, first);
    auto scores = tiles.dot_rows(queries, problem.key.rows(own.batch, key_head, first, count));
    problem.score(where, scores);
    const unsigned kept = problem.kept(where);
    unrolled<Tile::span>([&](int q) {
      T peak = peaks[q];
      unrolled<Tile::span>([&](int k) { peak = Larger{}(peak, scores[q][k]); });
      peak = warp_reduce<Tile::threads_across>(peak, Larger{});
      const T decay = fast_exp(peaks[q] - peak);
      peaks[q] = peak;
      sums[q] *= decay;
      unrolled<Tile::span>([&](int k) {
        const T weight = fast_exp(scores[q][k] - peak);
        sums[q] += weight;
        scores[q][k] = weight * problem.dropout_factor(kept, q, k);
        out[q][k] *= decay;
      });
    });
    tiles.add_mixture(scores, problem.value.rows(own.batch, key_head, first, count), own.feature,
                      out);
  }

  unrolled<Tile::span>([&](int q) {
    const T sum = warp_reduce<Tile::threads_across>(sums[q], functor::Add{});
    const T inverse = sum == 0 ? 0 : 1 / sum;
    unrolled<Tile::span>([&](int k) { out[q][k] *= inverse; });
    const int row = Tile::patch_row() + q;
    if (own.feature != 0 || Tile::patch_column() != 0 || row >= queries.rows) return;
    T* stats = problem.stats + 2 * problem.number_of(own.batch, own.head, own.position + row);
    stats[0] = peaks[q];
    stats[1] = inverse;
  });
  Tile::put(out, 1, problem.out.rows(own.batch, own.head, own.position, Tile::side), own.feature);
}

/// The gradients of the output, which backward reads, and of the inputs, which it writes.
template <class T>
struct Gradients {
  Heads out;
  Heads query;
  Heads key;
  Heads value;
  T* means;  // for each query, the sum of probability times its gradient, which is grad · out
};

/// Fills `Gradients::means`. One warp computes the dot product grad · out for one query.
template <class T>
__global__ void __launch_bounds__(block_size)
    find_mean_grads(const Heads out, const Heads grad, std::int64_t queries, T* means) {
  for_each_item(queries * warp_size, [&](std::int64_t item) {
    const std::int64_t query = item / warp_size;
    const std::int64_t head = query / out.positions;
    const auto row_of = [&](const Heads& array) {
      return array.rows(head / out.heads, head % out.heads, query % out.positions, 1);
    };
    const Matrix a = row_of(out);
    const Matrix b = row_of(grad);
    T sum = 0;
    for (int i = item % warp_size; i < a.columns; i += warp_size)
      sum += read<T>(a.elements, a.index(0, i)) * read<T>(b.elements, b.index(0, i));
    sum = warp_reduce(sum, functor::Add{});
    if (item % warp_size == 0) means[query] = sum;
  });
}

template <class T>
struct Recomputed {
  typename Tiles<T>::Patch weights;  // the probabilities after dropout
  typename Tiles<T>::Patch score_grads;
};

/// Computes one tile of scores again, and turns them into probabilities with forward's statistics.
/// A score's gradient is its probability times (that probability's gradient - the query's mean).
template <bool ByKey, class T>
__device__ __forceinline__ Recomputed<T> recompute(Tiles<T>& tiles, const Problem<T>& problem,
                                                   const Gradients<T>& grads, int batch, int head,
                                                   int first_query, int first_key) {
  const auto product = [&](const Heads& by_query, const Heads& by_key) {
    const Matrix a = by_query.rows(batch, head, first_query, problem.side);
    const Matrix b = by_key.rows(batch, head / problem.group, first_key, problem.side);
    return ByKey ? tiles.dot_rows(b, a) : tiles.dot_rows(a, b);
  };
  const ScorePatch<T, ByKey> where(batch, head, first_query, first_key);
  Recomputed<T> tile{product(problem.query, problem.key), product(grads.out, problem.value)};
  problem.score(where, tile.weights);
  const unsigned kept = problem.kept(where);
  unrolled<Tiles<T>::span>([&](int q) {
    const bool exists = where.first_query + q < problem.query.positions;
    const std::int64_t query =
        problem.number_of(batch, head, exists ? where.first_query + q : first_query);
    const T peak = problem.stats[2 * query];
    const T inverse_sum = problem.stats[2 * query + 1];
    const T mean_grad = grads.means[query];
    unrolled<Tiles<T>::span>([&](int k) {
      T& weight = where.at(tile.weights, q, k);
      T& grad = where.at(tile.score_grads, q, k);
      const T probability = fast_exp(weight - peak) * inverse_sum;
      const T factor = problem.dropout_factor(kept, q, k);
      weight = probability * factor;
      grad = probability * (grad * factor - mean_grad);
    });
  });
  return tile;
}

/// A block owns a tile of queries, and loops over the keys that they see.
template <class T>
__global__ void __launch_bounds__(block_size, resident_blocks)
    find_query_grads(const Tasks<T> tasks, const __grid_constant__ Problem<T> problem,
                     const __grid_constant__ Gradients<T> grads) {
  using Tile = Tiles<T>;
  __shared__ Tile tiles;
  const Corner own = tasks.of_block(true);
  typename Tile::Patch sums{};
  const int visible = problem.visible_keys(own.position);
  for (int first = 0; first < visible; first += Tile::side) {
    const int count = visible - first < Tile::side ? visible - first : Tile::side;
    const auto tile =
        recompute<false>(tiles, problem, grads, own.batch, own.head, own.position, first);
    const Matrix keys = problem.key.rows(own.batch, own.head / problem.group, first, count);
    tiles.add_mixture(tile.score_grads, keys, own.feature, sums);
  }
  Tile::put(sums, problem.scale, grads.query.rows(own.batch, own.head, own.position, Tile::side),
            own.feature);
}

/// A block owns a tile of keys, and loops over the queries that see them, in every head that shares
/// those keys.
template <class T>
__global__ void __launch_bounds__(block_size, resident_blocks)
    find_key_and_value_grads(const Tasks<T> tasks, const __grid_constant__ Problem<T> problem,
                             const __grid_constant__ Gradients<T> grads) {
  using Tile = Tiles<T>;
  __shared__ Tile tiles;
  const Corner own = tasks.of_block(false);
  typename Tile::Patch key_sums{};
  typename Tile::Patch value_sums{};
  for (int head = own.head * problem.group; head < (own.head + 1) * problem.group; ++head) {
    for (int first = problem.causal ? own.position : 0; first < problem.query.positions;
         first += Tile::side) {
      const auto tile =
          recompute<true>(tiles, problem, grads, own.batch, head, first, own.position);
      const auto rows_of = [&](const Heads& x) {
        return x.rows(own.batch, head, first, Tile::side);
      };
      tiles.add_mixture(tile.weights, rows_of(grads.out), own.feature, value_sums);
      tiles.add_mixture(tile.score_grads, rows_of(problem.query), own.feature, key_sums);
    }
  }
  const auto own_rows = [&](const Heads& x) {
    return x.rows(own.batch, own.head, own.position, Tile::side);
  };
  Tile::put(key_sums, problem.scale, own_rows(grads.key), own.feature);
  Tile::put(value_sums, 1, own_rows(grads.value), own.feature);
}

}  // namespace

void run_own(Gpu& gpu, const Attention& kernel) {
  with_real(kernel.problem.stats.dtype(), [&]<class T>() {
    const Problem<T> problem(kernel.problem);
    Tasks<T>(problem.out, problem.out.features)
        .launch(gpu, kernel.problem.out.size(0), attend<T>, problem);
  });
}

void run_own(Gpu& gpu, const AttentionBackward& kernel) {
  const Array& stats = kernel.problem.stats;
  const std::int64_t batch = kernel.grad.size(0);
  const std::int64_t queries = stats.numel() / 2;
  const Array means({queries}, stats.dtype(), stats.device());
  with_real(stats.dtype(), [&]<class T>() {
    const Problem<T> problem(kernel.problem);
    const Gradients<T> grads{Heads(kernel.grad), Heads(kernel.query_grad), Heads(kernel.key_grad),
                             Heads(kernel.value_grad), means.data<T>()};
    if (queries > 0) {
      enqueue(gpu, find_mean_grads<T>, grid_for(gpu, queries * warp_size), problem.out, grads.out,
              queries, grads.means);
    }
    Tasks<T>(grads.query, grads.query.features)
        .launch(gpu, batch, find_query_grads<T>, problem, grads);
    Tasks<T>(grads.key, std::max(grads.key.features, grads.value.features))
        .launch(gpu, batch, find_key_and_value_grads<T>, problem, grads);
  });
}

}  // namespace shardgrad::kernels::cuda
