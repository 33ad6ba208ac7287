#pragma once

#include <limits>

#include "grading/lesson.h"

// One head of attention, without ever holding all of its scores. All tensors are float32, need no
// gradient and must be left unchanged. There is at least one query and one key.

inline constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

struct Attention {
  Tensor q;     // [queries, features]
  Tensor k;     // [keys, features]
  Tensor v;     // [keys, value features]
  bool causal;  // whether query i sees only keys 0 to i
};

/// The softmax of some queries over the keys that they have met so far.
struct Running {
  Tensor peak;   // [queries, 1]: the highest score
  Tensor sum;    // [queries, 1]: the sum of exp(score - peak)
  Tensor total;  // [queries, value features]: the sum of exp(score - peak) * value
};

struct Result {
  Tensor out;  // [queries, value features]
  Tensor lse;  // [queries, 1]: the log of the sum of exp(score) over the keys that a query sees
};

struct Gradients {
  Tensor q;
  Tensor k;
  Tensor v;
};

// Given.

/// The matrix product of `a` and `b`. The checks watch its sizes and count its work.
Tensor product(const Tensor& a, const Tensor& b);

/// The state before any key.
inline Running nothing_seen(std::int64_t queries, std::int64_t value_features) {
  return {.peak = sg::full({queries, 1}, std::numeric_limits<float>::lowest()),
          .sum = sg::zeros({queries, 1}),
          .total = sg::zeros({queries, value_features})};
}

// Yours.

/// Returns the state after more keys, from their `scores` [queries, new keys] and `values`
/// [new keys, value features]. Any score may be -infinity, and so may all those of a query.
Running absorb(const Running& before, const Tensor& scores, const Tensor& values);

/// The scaled scores of at most `tile` queries from `first_query` on, with at most `tile` keys from
/// `first_key` on. It is smaller where either runs out. A hidden key's score is -infinity.
Tensor tile_scores(const Attention& attention, std::int64_t first_query, std::int64_t first_key,
                   std::int64_t tile);

/// Computes attention from tiles of at most `tile` queries by `tile` keys.
Result tiled_forward(const Attention& attention, std::int64_t tile);

/// The gradients of q, k and v, from forward's result and `grad`, the gradient of its `out`.
Gradients tiled_backward(const Attention& attention, const Result& saved, const Tensor& grad,
                         std::int64_t tile);
