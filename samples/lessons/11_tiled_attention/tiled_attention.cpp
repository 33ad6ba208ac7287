// The handout is docs/course/11_tiled_attention.md, and tiled_attention.h says what each function
// must do.

#include "tiled_attention.h"

#include <algorithm>
#include <cmath>

// BEGIN HELPERS
namespace {

double scale_of(const Attention& attention) { return 1 / std::sqrt(attention.q.size(1)); }

/// How many keys the tile of queries from `first_query` on can see.
std::int64_t keys_seen(const Attention& attention, std::int64_t first_query, std::int64_t tile) {
  const std::int64_t keys = attention.k.size(0);
  return attention.causal ? std::min(keys, first_query + tile) : keys;
}

}  // namespace
// END HELPERS

Running absorb(const Running& before, const Tensor& scores, const Tensor& values) {
  // BEGIN SOLUTION
  const Tensor peak = sg::maximum(before.peak, sg::amax(scores, 1, true));
  const Tensor decay = sg::exp(before.peak - peak);
  const Tensor weights = sg::exp(scores - peak);
  return {.peak = peak,
          .sum = before.sum * decay + sg::sum(weights, 1, true),
          .total = before.total * decay + product(weights, values)};
  // END SOLUTION
}

Tensor tile_scores(const Attention& attention, std::int64_t first_query, std::int64_t first_key,
                   std::int64_t tile) {
  // BEGIN SOLUTION
  const Tensor q = attention.q.slice(0, first_query, first_query + tile);
  const Tensor k = attention.k.slice(0, first_key, first_key + tile);
  Tensor scores = product(q, k.transpose(0, 1)) * scale_of(attention);
  if (!attention.causal) return scores;
  const Tensor query_positions = sg::arange(first_query, first_query + q.size(0)).unsqueeze(1);
  const Tensor key_positions = sg::arange(first_key, first_key + k.size(0));
  return sg::masked_fill(scores, key_positions > query_positions, minus_infinity);
  // END SOLUTION
}

Result tiled_forward(const Attention& attention, std::int64_t tile) {
  // BEGIN SOLUTION
  const std::int64_t queries = attention.q.size(0);
  const std::int64_t width = attention.v.size(1);
  Result result{.out = sg::empty({queries, width}), .lse = sg::empty({queries, 1})};
  for (std::int64_t i = 0; i < queries; i += tile) {
    Running running = nothing_seen(std::min(tile, queries - i), width);
    for (std::int64_t j = 0; j < keys_seen(attention, i, tile); j += tile) {
      running =
          absorb(running, tile_scores(attention, i, j, tile), attention.v.slice(0, j, j + tile));
    }
    result.out.slice(0, i, i + tile).copy_(running.total / running.sum);
    result.lse.slice(0, i, i + tile).copy_(running.peak + sg::log(running.sum));
  }
  return result;
  // END SOLUTION
}

Gradients tiled_backward(const Attention& attention, const Result& saved, const Tensor& grad,
                         std::int64_t tile) {
  // BEGIN SOLUTION
  const auto& [q, k, v, causal] = attention;
  const auto rows = [tile](const Tensor& x, std::int64_t first) {
    return x.slice(0, first, first + tile);
  };
  Gradients grads{.q = sg::zeros_like(q), .k = sg::zeros_like(k), .v = sg::zeros_like(v)};
  for (std::int64_t i = 0; i < q.size(0); i += tile) {
    const Tensor out_grad = rows(grad, i);
    const Tensor mean_grad = sg::sum(out_grad * rows(saved.out, i), 1, true);
    for (std::int64_t j = 0; j < keys_seen(attention, i, tile); j += tile) {
      const Tensor p = sg::exp(tile_scores(attention, i, j, tile) - rows(saved.lse, i));
      const Tensor p_grad = product(out_grad, rows(v, j).transpose(0, 1));
      const Tensor product_grad = p * (p_grad - mean_grad) * scale_of(attention);
      rows(grads.q, i) += product(product_grad, rows(k, j));
      rows(grads.k, j) += product(product_grad.transpose(0, 1), rows(q, i));
      rows(grads.v, j) += product(p.transpose(0, 1), out_grad);
    }
  }
  return grads;
  // END SOLUTION
}
