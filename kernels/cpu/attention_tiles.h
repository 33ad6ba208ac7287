#pragma once

#include <algorithm>
#include <array>

#include "shardgrad/kernels/cpu/attention_parts.h"
#include "shardgrad/kernels/cpu/head.h"
#include "shardgrad/kernels/cpu/pairs.h"
#include "shardgrad/kernels/cpu/random.h"
#include "shardgrad/kernels/cpu/tile_product.h"

// Attention by tiles, as in FlashAttention: the full matrix of scores is never stored. Forward
// takes a tile of queries through the keys, one tile at a time, and keeps a running softmax.
// Backward recomputes each tile of scores from two numbers per query that forward saved.
//
// Read `forward_tile` and then `backward_tile`, and at first skip whatever depends on `Pairs`. A
// tile of scores is stored as [keys, queries], so that each query is one lane of a vector register
// and the softmax needs no sums across lanes.
namespace shardgrad::kernels::cpu::attention {

inline constexpr std::int64_t lanes = AttentionParts::tile_queries;
inline constexpr std::int64_t tile_keys = 96;

template <class T>
using PerQuery = std::array<T, lanes>;

/// Calls `body(index in the tile, query)` for each score of a tile of `keys` rows.
template <class T, class Body>
void for_each_score(std::int64_t keys, const Body& body) {
  vectorised<T>([=](auto /*width*/) {
    for (std::int64_t key = 0; key < keys; ++key) {
#pragma omp simd
      for (std::int64_t query = 0; query < lanes; ++query) body(key * lanes + query, query);
    }
  });
}

/// One thread's buffers, and the steps of forward and backward. With `Pairs`, the products take
/// pairs of bfloat16 (see pairs.h), so the probabilities are rounded to bfloat16, as on a GPU.
template <class T, bool Pairs>
class Tiles {
 public:
  Tiles(const AttentionProblem& problem, bool for_backward) : problem_(problem) {
    if (for_backward) allocate_for_backward();
  }

  /// Begins a task, which is one head of keys of one sample, by reading its keys and values.
  void start(std::int64_t task) {
    batch_ = task / key_heads_;
    key_head_ = task % key_heads_;
    Head(problem_.key, batch_, key_head_).read(0, keys_, key_.get());
    Head(problem_.value, batch_, key_head_).read(0, keys_, value_.get());
    if constexpr (Pairs) {
      // `project` needs pairs of neighbouring features, and `mix_into_queries` pairs of rows.
      // Forward projects the keys and mixes the values. Backward projects both, and mixes the keys.
      const bool for_backward = grad_ != nullptr;
      pair_rows((for_backward ? key_ : value_).get(), keys_, for_backward ? depth_ : width_,
                mixed_.get());
      pair_neighbours(key_.get(), keys_ * depth_ / 2, key_.get());
      if (for_backward) pair_neighbours(value_.get(), keys_ * width_ / 2, value_.get());
    }
  }

  void forward(const AttentionParts& parts, std::int64_t part) {
    for_each_query_tile(parts, part, [&] { forward_tile(); });
  }

  /// Writes this part's contribution to `grads`: first the keys' gradients, then the values'.
  void backward(const AttentionBackward& kernel, const AttentionParts& parts, std::int64_t part,
                T* grads) {
    key_grad_ = grads;
    value_grad_ = grads + keys_ * depth_;
    std::fill_n(grads, keys_ * (depth_ + width_), 0);
    for_each_query_tile(parts, part, [&] { backward_tile(kernel); });
    if constexpr (Pairs) scale(key_grad_, keys_ * depth_, static_cast<T>(problem_.scale));
  }

 private:
  /// Loads each tile of queries of one part, and calls `body()`. Tiles are dealt to the parts in
  /// turn, because under a causal mask late queries see more keys and so take longer.
  void for_each_query_tile(const AttentionParts& parts, std::int64_t part, const auto& body) {
    const std::int64_t group = heads_ / key_heads_;
    const std::int64_t tiles = ceil_div(queries_, lanes);
    for (std::int64_t tile = part; tile < group * tiles; tile += parts.count) {
      head_ = key_head_ * group + tile / tiles;
      first_query_ = tile % tiles * lanes;
      rows_ = std::min(lanes, queries_ - first_query_);
      // With `Pairs` the scores are scaled instead: a scaled query would be rounded to bfloat16.
      read_queries(problem_.query, static_cast<T>(Pairs ? 1 : problem_.scale), query_.get(),
                   query_by_lane_.get());
      body();
    }
  }

  /// For each tile of keys that the causal mask does not hide completely, puts the masked scores in
  /// `scores_` and calls `body(first key, number of keys)`.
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

  /// The online softmax. For each query, `peak` is the highest score so far, `sum` is the sum of
  /// exp(score - peak), and `out_` is the sum of the values weighted by those exponentials. When
  /// the peak rises, both sums are multiplied by `decay`, which is exp(old peak - new peak).
  void forward_tile() {
    PerQuery<T> peaks;
    PerQuery<T> sums{};
    // The peaks start finite, so that a query whose keys are all masked gives 0 and not NaN.
    peaks.fill(std::numeric_limits<T>::lowest());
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
      mix_into_queries(scores, (Pairs ? mixed_ : value_).get(), first, count, width_, out_.get());
    });
    // Divide by the sum at last, and save the peak and 1 / sum for backward.
    T* stats = stats_of_tile();
    for (std::int64_t q = 0; q < rows_; ++q) {
      sum[q] = sum[q] == 0 ? 0 : 1 / sum[q];
      stats[2 * q] = peak[q];
      stats[2 * q + 1] = sum[q];
    }
    scale_rows(out_.get(), width_, sum);
    Head(problem_.out, batch_, head_).write(first_query_, rows_, out_.get());
  }

  /// Recomputes each probability p as exp(score - peak) / sum. The gradient of p is grad · value,
  /// and the gradient of its score is p times (that gradient - the query's `mean_grad`).
  void backward_tile(const AttentionBackward& kernel) {
    read_queries(kernel.grad, 1, grad_.get(), grad_by_lane_.get());
    Head(problem_.out, batch_, head_).read(first_query_, rows_, out_.get());
    PerQuery<T> peaks{};
    PerQuery<T> inverse_sums{};
    // For each query, the sum over the keys of p times the gradient of p. It equals grad · out.
    PerQuery<T> mean_grads{};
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
      mix_into_queries(score_grads, (Pairs ? mixed_ : key_).get(), first, count, depth_,
                       query_grad_.get());
    });
    scale(query_grad_.get(), rows_ * depth_, static_cast<T>(problem_.scale));
    Head(kernel.query_grad, batch_, head_).write(first_query_, rows_, query_grad_.get());
  }

  /// How many Ts hold `n` elements along the dimension that a product sums over.
  static std::int64_t steps(std::int64_t n) { return Pairs ? (n + 1) / 2 : n; }
  // With `Pairs`, these two pack a matrix for a product that sums over its rows, or over its
  // columns. Without `Pairs` they return the matrix as it is.
  static const T* by_rows(const T* x, std::int64_t rows, std::int64_t n, T* buffer) {
    if constexpr (Pairs) pair_rows(x, rows, n, buffer);
    return Pairs ? buffer : x;
  }
  static const T* by_columns(const T* x, std::int64_t count, T* buffer) {
    if constexpr (Pairs) pair_neighbours(x, count / 2, buffer);
    return Pairs ? buffer : x;
  }

  // The three products. `by_key` has a row for each key, `by_query` has a row for each query, and
  // `by_lane` is a transposed `by_query`.
  //     project:          tile = by_key by_lane
  //     mix_into_queries: by_query += tileᵀ by_key
  //     mix_into_keys:    by_key += tile by_query
  using Product = TileProduct<T, Pairs>;
  static void project(const T* by_key, std::int64_t first, std::int64_t keys, std::int64_t n,
                      const T* by_lane, T* tile) {
    Product{keys, lanes, steps(n), by_key + first * steps(n), steps(n), 1, by_lane, tile, nullptr}
        .run();
  }
  void mix_into_queries(const T* tile, const T* by_key, std::int64_t first, std::int64_t keys,
                        std::int64_t n, T* by_query) const {
    Product{rows_,
            n,
            steps(keys),
            by_rows(tile, keys, lanes, paired_tile_.get()),
            1,
            lanes,
            by_key + steps(first) * n,
            by_query,
            by_query}
        .run();
  }
  void mix_into_keys(const T* tile, std::int64_t keys, const T* by_query, std::int64_t n,
                     T* by_key) const {
    Product{keys,         n, steps(rows_), by_columns(tile, keys * lanes, paired_tile_.get()),
            steps(lanes), 1, by_query,     by_key,
            by_key}
        .run();
  }

  /// Reads this tile's rows of `array`, times `factor`, into `by_query`, and their transpose into
  /// `by_lane`. If the tile has fewer queries than lanes, the rest is zeros.
  void read_queries(const Array& array, T factor, T* by_query, T* by_lane) const {
    const std::int64_t n = array.size(3);
    Head(array, batch_, head_).read(first_query_, rows_, by_query);
    std::fill(by_query + rows_ * n, by_query + lanes * n, 0);
    if (factor != 1) scale(by_query, rows_ * n, factor);
    transpose_rows<lanes>(by_columns(by_query, lanes * n, paired_tile_.get()), steps(n), lanes,
                          steps(n), by_lane);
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
  std::int64_t depth_ = problem_.key.size(3);    // the features of a query or a key
  std::int64_t width_ = problem_.value.size(3);  // the features of a value

  // The tile of queries at hand.
  std::int64_t batch_ = 0;
  std::int64_t key_head_ = 0;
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
  Buffer<T> paired_tile_ =
      make_buffer<T>(Pairs ? steps(lanes) * std::max({tile_keys, depth_, width_}) : 0);
  Buffer<T> mixed_ = make_buffer<T>(Pairs ? steps(keys_) * std::max(depth_, width_) : 0);
  Buffer<T> paired_queries_, paired_grads_;
  Buffer<T> query_grad_, grad_, grad_by_lane_, score_grads_;
  T* key_grad_ = nullptr;
  T* value_grad_ = nullptr;
};

}  // namespace shardgrad::kernels::cpu::attention
