#include <algorithm>
#include <array>

#include "shardgrad/kernels/cpu/attention_parts.h"
#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/one_query_attention.h"
#include "shardgrad/kernels/cpu/pairs.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/random.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"
#include "shardgrad/kernels/cpu/tile_product.h"

// Attention by tiles, as in FlashAttention: forward keeps a running softmax, and backward
// recomputes each tile of scores. A tile is stored as [keys, queries], so that each query is a
// vector lane and the softmax needs no sums across lanes.
namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t lanes = AttentionParts::tile_queries;
constexpr std::int64_t tile_keys = 96;

template <class T>
using PerQuery = std::array<T, lanes>;

/// The [positions, features] matrix of one head.
struct Head {
  Head(const Array& array, std::int64_t batch, std::int64_t head)
      : start(Strand(array, array.stride(3)) + (batch * array.stride(0) + head * array.stride(1))),
        row_stride(array.stride(2)),
        width(array.size(3)) {}

  Strand row(std::int64_t index) const { return start + index * row_stride; }
  template <class T>
  void read(std::int64_t first, std::int64_t count, T* to) const {
    if (const T* from = row(first).direct_or<T>(nullptr))
      return copy_rows<T>(from, row_stride, to, width, count);
    if (const auto* from = row(first).direct_or<detail::BFloat16>(nullptr))
      return copy_rows<T>(from, row_stride, to, width, count);
    for (std::int64_t i = 0; i < count; ++i) copy_in(row(first + i), width, to + i * width);
  }
  template <class T>
  void write(std::int64_t first, std::int64_t count, const T* from) const {
    if (T* to = row(first).direct_or<T>(nullptr))
      return copy_rows<T>(from, width, to, row_stride, count);
    if (auto* to = row(first).direct_or<detail::BFloat16>(nullptr))
      return copy_rows<T>(from, width, to, row_stride, count);
    for (std::int64_t i = 0; i < count; ++i)
      copy_out(from + i * width, width, row(first + i), false);
  }
  /// A head's rows are short and far apart, so one tight loop, whose cache misses overlap, pays.
  template <class T>
  void copy_rows(const auto* from, std::int64_t from_stride, auto* to, std::int64_t to_stride,
                 std::int64_t count) const {
    vectorised<T>([=, n = width](auto /*width*/) {
      for (std::int64_t i = 0; i < count; ++i) {
#pragma omp simd
        for (std::int64_t j = 0; j < n; ++j) detail::convert(from[i * from_stride + j], to[i * to_stride + j]);
      }
    });
  }

  Strand start;
  std::int64_t row_stride;
  std::int64_t width;
};

/// Calls `body(element, query)` on a tile of `keys` rows.
template <class T, class Body>
void for_each_score(std::int64_t keys, const Body& body) {
  vectorised<T>([=](auto /*width*/) {
    for (std::int64_t key = 0; key < keys; ++key) {
#pragma omp simd
      for (std::int64_t query = 0; query < lanes; ++query) body(key * lanes + query, query);
    }
  });
}

/// One thread's buffers, and the steps that forward and backward share. With `Pairs` the products
/// take bfloat16, to which the probabilities are rounded as they are on a GPU.
template <class T, bool Pairs>
class Tiles {
 public:
  Tiles(const AttentionProblem& problem, std::int64_t task, bool for_backward)
      : problem_(problem), batch_(task / key_heads_), key_head_(task % key_heads_) {
    Head(problem_.key, batch_, key_head_).read(0, keys_, key_.get());
    Head(problem_.value, batch_, key_head_).read(0, keys_, value_.get());
    if (for_backward) allocate_for_backward();
    if constexpr (Pairs) {
      // Forward projects with keys and mixes values. Backward also projects with values, and mixes keys.
      const auto paired = [&](Buffer<T>& rows, std::int64_t n, bool projects, bool mixes) {
        Buffer<T> mixed = make_buffer<T>(mixes ? steps(keys_) * n : 0);
        if (mixes) pair_rows(rows.get(), keys_, n, mixed.get());
        if (projects) pair_neighbours(rows.get(), keys_ * n / 2, rows.get());
        return mixed;
      };
      paired_keys_ = paired(key_, depth_, true, for_backward);
      paired_values_ = paired(value_, width_, for_backward, !for_backward);
    }
  }

  void forward(const AttentionParts& parts, std::int64_t part) {
    for_each_query_tile(parts, part, [&] { forward_tile(); });
  }

  /// `grads` gets this part's terms: those of all keys, and then those of all values.
  void backward(const AttentionBackward& kernel, const AttentionParts& parts, std::int64_t part,
                T* grads) {
    key_grad_ = grads;
    value_grad_ = grads + keys_ * depth_;
    std::fill_n(grads, keys_ * (depth_ + width_), 0);
    for_each_query_tile(parts, part, [&] { backward_tile(kernel); });
    if constexpr (Pairs) scale(key_grad_, keys_ * depth_, static_cast<T>(problem_.scale));
  }

 private:
  /// The parts take turns, so that each gets early and late queries and equal causal work.
  void for_each_query_tile(const AttentionParts& parts, std::int64_t part, const auto& body) {
    const std::int64_t group = heads_ / key_heads_;
    const std::int64_t tiles = ceil_div(queries_, lanes);
    for (std::int64_t tile = part; tile < group * tiles; tile += parts.count) {
      head_ = key_head_ * group + tile / tiles;
      first_query_ = tile % tiles * lanes;
      rows_ = std::min(lanes, queries_ - first_query_);
      // Scaling a query before it is paired would round it.
      read_queries(problem_.query, static_cast<T>(Pairs ? 1 : problem_.scale), query_.get(),
                   query_by_lane_.get());
      body();
    }
  }

  /// Calls `body(first key, keys)` with the masked scores of each tile that is not wholly masked.
  void for_each_key_tile(const auto& body) {
    const std::int64_t visible = problem_.causal ? std::min(keys_, first_query_ + rows_) : keys_;
    for (std::int64_t first = 0; first < visible; first += tile_keys) {
      const std::int64_t count = std::min(tile_keys, visible - first);
      project(key_.get(), first, count, depth_, query_by_lane_.get(), scores_.get());
      if constexpr (Pairs) scale(scores_.get(), count * lanes, static_cast<T>(problem_.scale));
      apply_masks(first, count);
      if (problem_.dropout > 0) draw_dropout(first, count);
      body(first, count);
    }
  }

  void forward_tile() {
    PerQuery<T> peaks;
    PerQuery<T> sums{};
    peaks.fill(
        std::numeric_limits<T>::lowest());  // finite, so that a masked row gives 0 and not NaN
    T* peak = peaks.data();
    T* sum = sums.data();
    T* scores = scores_.get();
    std::fill_n(out_.get(), rows_ * width_, 0);
    for_each_key_tile([&](std::int64_t first, std::int64_t count) {
      PerQuery<T> decays = peaks;
      T* decay = decays.data();
      for_each_score<T>(
          count, [=](auto i, auto q) { peak[q] = scores[i] > peak[q] ? scores[i] : peak[q]; });
      if (first > 0) {
        simd_for<T>(lanes, [=](auto q) { sum[q] *= decay[q] = math::exp(decay[q] - peak[q]); });
        scale_rows(out_.get(), width_, decay);
      }
      for_each_score<T>(
          count, [=](auto i, auto q) { sum[q] += scores[i] = math::exp(scores[i] - peak[q]); });
      apply_dropout(scores, count);
      mix_into_queries(scores, Pairs ? paired_values_.get() : value_.get(), first, count, width_, out_.get());
    });
    T* stats = stats_of_tile();
    for (std::int64_t q = 0; q < rows_; ++q) {
      sum[q] = sum[q] == 0 ? 0 : 1 / sum[q];
      stats[2 * q] = peak[q];
      stats[2 * q + 1] = sum[q];
    }
    scale_rows(out_.get(), width_, sum);
    Head(problem_.out, batch_, head_).write(first_query_, rows_, out_.get());
  }

  void backward_tile(const AttentionBackward& kernel) {
    read_queries(kernel.grad, 1, grad_.get(), grad_by_lane_.get());
    Head(problem_.out, batch_, head_).read(first_query_, rows_, out_.get());
    PerQuery<T> peaks{};
    PerQuery<T> inverse_sums{};
    PerQuery<T> mean_grads{};  // of the probabilities, weighted by them: grad · out
    for (std::int64_t q = 0; q < rows_; ++q) {
      const T* grad = grad_.get() + q * width_;
      const T* out = out_.get() + q * width_;
      mean_grads[q] = simd_sum<T>(width_, [=](auto i) { return grad[i] * out[i]; });
      peaks[q] = stats_of_tile()[2 * q];
      inverse_sums[q] = stats_of_tile()[2 * q + 1];
    }
    const T* peak = peaks.data();
    const T* inverse_sum = inverse_sums.data();
    const T* mean_grad = mean_grads.data();
    T* scores = scores_.get();
    T* score_grads = score_grads_.get();
    std::fill_n(query_grad_.get(), rows_ * depth_, 0);
    const T* grads = by_rows(grad_.get(), rows_, width_, paired_grads_.get());
    const T* queries = by_rows(query_.get(), rows_, depth_, paired_queries_.get());
    for_each_key_tile([&](std::int64_t first, std::int64_t count) {
      project(value_.get(), first, count, width_, grad_by_lane_.get(), score_grads);
      apply_dropout(score_grads, count);
      for_each_score<T>(count, [=](auto i, auto q) {
        const T probability = math::exp(scores[i] - peak[q]) * inverse_sum[q];
        scores[i] = probability;
        score_grads[i] = probability * (score_grads[i] - mean_grad[q]);
      });
      apply_dropout(scores, count);
      mix_into_keys(scores, count, grads, width_, value_grad_ + first * width_);
      mix_into_keys(score_grads, count, queries, depth_, key_grad_ + first * depth_);
      mix_into_queries(score_grads, Pairs ? paired_keys_.get() : key_.get(), first, count, depth_, query_grad_.get());
    });
    scale(query_grad_.get(), rows_ * depth_, static_cast<T>(problem_.scale));
    Head(kernel.query_grad, batch_, head_).write(first_query_, rows_, query_grad_.get());
  }

  /// How many Ts a product's depth of `n` takes.
  static std::int64_t steps(std::int64_t n) { return Pairs ? (n + 1) / 2 : n; }
  // A matrix as a product takes it whose depth runs down its rows, or along them.
  static const T* by_rows(const T* x, std::int64_t rows, std::int64_t n, T* buffer) {
    if constexpr (Pairs) pair_rows(x, rows, n, buffer);
    return Pairs ? buffer : x;
  }
  static const T* by_columns(const T* x, std::int64_t count, T* buffer) {
    if constexpr (Pairs) pair_neighbours(x, count / 2, buffer);
    return Pairs ? buffer : x;
  }

  // The three products: tile = by_key by_lane; by_query += tileᵀ by_key; by_key += tile by_query.
  using Product = TileProduct<T, Pairs>;
  static void project(const T* by_key, std::int64_t first, std::int64_t keys, std::int64_t n,
                      const T* by_lane, T* tile) {
    Product{keys, lanes, steps(n), by_key + first * steps(n), steps(n), 1, by_lane, tile, nullptr}.run();
  }
  void mix_into_queries(const T* tile, const T* by_key, std::int64_t first, std::int64_t keys,
                        std::int64_t n, T* by_query) const {
    Product{rows_, n, steps(keys), by_rows(tile, keys, lanes, paired_tile_.get()), 1, lanes, by_key + steps(first) * n, by_query, by_query}.run();
  }
  void mix_into_keys(const T* tile, std::int64_t keys, const T* by_query, std::int64_t n,
                     T* by_key) const {
    Product{keys, n, steps(rows_), by_columns(tile, keys * lanes, paired_tile_.get()), steps(lanes), 1, by_query, by_key, by_key}.run();
  }

  /// Reads this tile's rows times `factor`, both as they are and transposed. Spare lanes are 0.
  void read_queries(const Array& array, T factor, T* by_query, T* by_lane) const {
    const std::int64_t n = array.size(3);
    Head(array, batch_, head_).read(first_query_, rows_, by_query);
    std::fill(by_query + rows_ * n, by_query + lanes * n, 0);
    if (factor != 1) scale(by_query, rows_ * n, factor);
    transpose_rows<lanes>(by_columns(by_query, lanes * n, paired_tile_.get()), steps(n), lanes, steps(n), by_lane);
  }

  void apply_masks(std::int64_t first, std::int64_t count) {
    T* scores = scores_.get();
    if (problem_.mask.defined()) {
      const Head mask(problem_.mask, batch_, head_);
      std::array<T, tile_keys> buffer;
      for (std::int64_t q = 0; q < rows_; ++q) {
        const T* added =
            load(mask.row(first_query_ + q) + first * mask.start.stride, count, buffer.data());
        for (std::int64_t key = 0; key < count; ++key) scores[key * lanes + q] += added[key];
      }
    }
    if (!problem_.causal) return;
    for (std::int64_t key = std::max(first, first_query_); key < first + count; ++key) {
      std::fill_n(scores + (key - first) * lanes, key - first_query_, -math::infinity<T>);
    }
  }

  void draw_dropout(std::int64_t first, std::int64_t count) {
    const auto keep = static_cast<float>(1 - problem_.dropout);
    const auto boost = static_cast<T>(1 / (1 - problem_.dropout));
    std::array<float, tile_keys> draws;
    std::fill_n(dropout_.get(), count * lanes, 0);
    for (std::int64_t q = 0; q < rows_; ++q) {
      const std::int64_t number = problem_.random.at(batch_, head_, first_query_ + q, first);
      draw_uniform({problem_.random.first.key, number}, count, draws.data());
      for (std::int64_t key = 0; key < count; ++key)
        dropout_[key * lanes + q] = draws[key] < keep ? boost : 0;
    }
  }

  void apply_dropout(T* tile, std::int64_t count) const {
    const T* factors = dropout_.get();
    if (problem_.dropout > 0) simd_for<T>(count * lanes, [=](auto i) { tile[i] *= factors[i]; });
  }

  static void scale(T* values, std::int64_t n, T factor) {
    simd_for<T>(n, [=](auto i) { values[i] *= factor; });
  }
  void scale_rows(T* by_query, std::int64_t n, const T* factors) const {
    for (std::int64_t q = 0; q < rows_; ++q) scale(by_query + q * n, n, factors[q]);
  }

  std::int64_t number_of_first_query() const {
    return (batch_ * heads_ + head_) * queries_ + first_query_;
  }
  T* stats_of_tile() const { return stats_ + 2 * number_of_first_query(); }

  void allocate_for_backward() {
    if constexpr (Pairs) {
      paired_queries_ = make_buffer<T>(steps(lanes) * depth_);
      paired_grads_ = make_buffer<T>(steps(lanes) * width_);
    }
    query_grad_ = make_buffer<T>(lanes * depth_);
    grad_ = make_buffer<T>(lanes * width_);
    grad_by_lane_ = make_buffer<T>(lanes * width_);
    score_grads_ = make_buffer<T>(tile_keys * lanes);
  }

  const AttentionProblem& problem_;
  T* stats_ = problem_.stats.data<T>();
  std::int64_t heads_ = problem_.query.size(1);
  std::int64_t key_heads_ = problem_.key.size(1);
  std::int64_t queries_ = problem_.query.size(2);
  std::int64_t keys_ = problem_.key.size(2);
  std::int64_t depth_ = problem_.key.size(3);
  std::int64_t width_ = problem_.value.size(3);

  std::int64_t batch_;
  std::int64_t key_head_;

  // The tile of queries at hand.
  std::int64_t head_ = 0;
  std::int64_t first_query_ = 0;
  std::int64_t rows_ = 0;

  Buffer<T> key_ = make_buffer<T>(keys_ * depth_);
  Buffer<T> value_ = make_buffer<T>(keys_ * width_);
  Buffer<T> query_ = make_buffer<T>(lanes * depth_);
  Buffer<T> query_by_lane_ = make_buffer<T>(lanes * depth_);
  Buffer<T> out_ = make_buffer<T>(lanes * width_);
  Buffer<T> scores_ = make_buffer<T>(tile_keys * lanes);
  Buffer<T> dropout_ = make_buffer<T>(tile_keys * lanes);
  Buffer<T> paired_tile_ = make_buffer<T>(Pairs ? steps(lanes) * std::max({tile_keys, depth_, width_}) : 0);
  Buffer<T> paired_keys_, paired_values_, paired_queries_, paired_grads_;
  Buffer<T> query_grad_, grad_, grad_by_lane_, score_grads_;
  T* key_grad_ = nullptr;
  T* value_grad_ = nullptr;
};

/// Calls `body.template operator()<T, Pairs>()`.
void with_products_for(const AttentionProblem& problem, const auto& body) {
  if (problem.query.dtype() == bfloat16 && has_bf16_instructions() &&
      (problem.key.size(3) | problem.value.size(3)) % 32 == 0)
    return body.template operator()<float, true>();
  with_real(problem.stats.dtype(), [&]<class T>() { body.template operator()<T, false>(); });
}

/// Calls `body(task, first part, end)`: once for each head of keys if that keeps the threads busy,
/// and otherwise for each part of one.
void for_each_key_head(const AttentionProblem& problem, const AttentionParts& parts, const auto& body) {
  const std::int64_t tasks = problem.key.size(0) * problem.key.size(1);
  const std::int64_t pieces = parts.are_spread(available_threads()) ? parts.count : 1;
  const std::int64_t each = parts.count / pieces;
  parallel_for(tasks * pieces, problem.query.size(2) * problem.key.size(2) * 32,
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t i = begin; i < end; ++i)
                   body(i / pieces, i % pieces * each, (i % pieces + 1) * each);
               });
}

/// The parts' terms are added in their order, whether one thread or several made them.
template <class T, bool Pairs>
void attend_backward(const AttentionBackward& kernel) {
  const AttentionProblem& problem = kernel.problem;
  const AttentionParts parts(problem.query.shape(), problem.key.shape());
  const std::int64_t key_heads = problem.key.size(1);
  const std::int64_t keys = problem.key.size(2);
  const std::int64_t size = keys * (problem.key.size(3) + problem.value.size(3));
  const auto add = [size](T* total, const T* terms) {
    simd_for<T>(size, [=](auto i) { total[i] += terms[i]; });
  };
  const auto write = [&](std::int64_t task, const T* total) {
    Head(kernel.key_grad, task / key_heads, task % key_heads).write(0, keys, total);
    Head(kernel.value_grad, task / key_heads, task % key_heads).write(0, keys, total + keys * problem.key.size(3));
  };
  if (!parts.are_spread(available_threads())) {
    return for_each_key_head(problem, parts, [&](std::int64_t task, auto /*first*/, std::int64_t end) {
      Tiles<T, Pairs> tiles(problem, task, true);
      const Buffer<T> total = make_buffer<T>(std::min<std::int64_t>(end, 2) * size);
      for (std::int64_t part = 0; part < end; ++part) {
        tiles.backward(kernel, parts, part, total.get() + (part > 0 ? size : 0));
        if (part > 0) add(total.get(), total.get() + size);
      }
      write(task, total.get());
    });
  }
  const Array all({parts.key_heads * parts.count * size}, dtype_of<T>, problem.key.device());
  const auto terms = [&](std::int64_t task, std::int64_t part) {
    return all.data<T>() + (task * parts.count + part) * size;
  };
  for_each_key_head(problem, parts, [&](std::int64_t task, std::int64_t part, auto /*end*/) {
    Tiles<T, Pairs>(problem, task, true).backward(kernel, parts, part, terms(task, part));
  });
  for_each_task(parts.key_heads, [&](std::int64_t task) {
    for (std::int64_t part = 1; part < parts.count; ++part) add(terms(task, 0), terms(task, part));
    write(task, terms(task, 0));
  });
}

}  // namespace

void run(const Attention& kernel) {
  const AttentionProblem& problem = kernel.problem;
  if (problem.query.size(2) == 1 && !problem.causal && !problem.mask.defined() &&
      problem.dropout == 0)
    return attend_with_one_query(problem);
  const AttentionParts parts(problem.query.shape(), problem.key.shape());
  with_products_for(problem, [&]<class T, bool Pairs>() {
    for_each_key_head(problem, parts, [&](std::int64_t task, std::int64_t first, std::int64_t end) {
      Tiles<T, Pairs> tiles(problem, task, false);
      for (std::int64_t part = first; part < end; ++part) tiles.forward(parts, part);
    });
  });
}

void run(const AttentionBackward& kernel) {
  with_products_for(kernel.problem, [&]<class T, bool Pairs>() { attend_backward<T, Pairs>(kernel); });
}

}  // namespace shardgrad::kernels::cpu
