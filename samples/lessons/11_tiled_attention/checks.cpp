#include "grading/checks.h"

#include <algorithm>
#include <cmath>

#include "tiled_attention.h"

namespace {

using namespace course;

struct Cost {
  std::int64_t multiply_adds = 0;
  std::int64_t longest_side = 0;
  std::int64_t peak_bytes = 0;
};
Cost cost;

Cost cost_of(const std::function<void()>& work) {
  cost = {};
  cost.peak_bytes = extra_bytes_held(work);
  return cost;
}

constexpr std::int64_t features = 6;
constexpr std::int64_t value_features = 4;

struct Case {
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t tile;
  bool causal = false;
  double offset = 0;  // is added to every score

  Attention inputs() const {
    Attention attention{.q = pattern({queries, features}, 1) * 3,
                        .k = pattern({keys, features}, 2),
                        .v = pattern({keys, value_features}, 3),
                        .causal = causal};
    if (offset != 0) {
      attention.q.select(1, 0).fill_(offset * std::sqrt(features));
      attention.k.select(1, 0).fill_(1);
    }
    return attention;
  }
  Tensor grad() const { return pattern({queries, value_features}, 4); }
  std::string name() const {
    return fmt::format("{} queries and {} keys in tiles of {} ({}, scores near {})", queries, keys,
                       tile, causal ? "causal" : "not causal", offset);
  }
};

std::vector<Case> cases() {
  std::vector<Case> all;
  for (const bool causal : {false, true}) {
    all.insert(all.end(), {{24, 24, 8, causal},
                           {1, 1, 4, causal},
                           {5, 5, 1, causal},
                           {7, 7, 64, causal},
                           {29, 29, 8, causal},
                           {10, 23, 7, causal},
                           {23, 10, 7, causal},
                           {19, 19, 8, causal, 200},
                           {19, 19, 8, causal, -200},
                           {500, 500, 32, causal}});
  }
  return all;
}

Tensor all_scores(const Attention& attention) {
  Tensor scores = sg::linear(attention.q, attention.k) / std::sqrt(attention.q.size(1));
  if (!attention.causal) return scores;
  return sg::where(sg::tril(sg::ones_like(scores)) == 1, scores, minus_infinity);
}

/// Attention as its formula reads, which holds all the scores.
Result plain_forward(const Attention& attention) {
  const Tensor scores = all_scores(attention);
  return {.out = sg::matmul(sg::softmax(scores, 1), attention.v),
          .lse = sg::logsumexp(scores, 1, true)};
}

Gradients plain_backward(const Case& test) {
  const Attention attention = test.inputs();
  for (const Tensor& x : {attention.q, attention.k, attention.v}) x.requires_grad_();
  sg::matmul(sg::softmax(all_scores(attention), 1), attention.v).backward(test.grad());
  return {.q = attention.q.grad(), .k = attention.k.grad(), .v = attention.v.grad()};
}

void expect_unchanged(const Attention& attention, const Case& test) {
  const Attention original = test.inputs();
  expect_close(attention.q, original.q, "q, which you must leave unchanged,", 0);
  expect_close(attention.k, original.k, "k, which you must leave unchanged,", 0);
  expect_close(attention.v, original.v, "v, which you must leave unchanged,", 0);
}

void expect_tiled(const Cost& spent, const Case& test, std::int64_t multiply_adds_per_score) {
  expect(spent.longest_side <= std::max(test.tile, features),
         fmt::format("for {}, a product had a side of {}, which is more than a tile", test.name(),
                     spent.longest_side));
  if (test.queries < 100) return;
  const std::int64_t input_floats = test.queries * (2 * features + value_features);
  const std::int64_t limit = 4 * (4 * input_floats + 16 * test.tile * test.tile);
  expect(spent.peak_bytes <= limit,
         fmt::format("for {}, you held {:.0f} kB at once, and the limit is {:.0f} kB", test.name(),
                     kilobytes(spent.peak_bytes), kilobytes(limit)));
  const std::int64_t all = test.queries * test.keys * multiply_adds_per_score;
  const std::int64_t allowed = all * (test.causal ? 9 : 15) / 10;
  expect(spent.multiply_adds <= allowed,
         fmt::format("for {}, the products took {} multiply-adds, and the limit is {}{}",
                     test.name(), spent.multiply_adds, allowed,
                     test.causal ? ": skip the tiles that are wholly hidden" : ""));
}

void check_absorb() {
  const Tensor values = pattern({12, 3}, 1);
  for (const double offset : {0, 500, -500}) {
    const Tensor scores = pattern({5, 12}) * 4 + offset;
    scores[0].slice(0, 0, 5).fill_(minus_infinity);
    scores[1].slice(0, 3).fill_(minus_infinity);
    scores[2][7].fill_(offset + 300);
    scores[3][0].fill_(offset + 300);
    Running running = nothing_seen(5, 3);
    std::int64_t seen = 0;
    for (const std::int64_t end : {4, 5, 9, 12}) {
      const Running before = running;
      const auto inputs = [&] {
        return sg::cat({before.peak, before.sum, before.total, scores.clone().clamp_(-1e4)}, 1);
      };
      const Tensor original = inputs();
      running = absorb(before, scores.slice(1, seen, end), values.slice(0, seen, end));
      expect(sg::all(inputs() == original).item<bool>(), "absorb changed its arguments");
      seen = end;
      if (seen < 9) continue;  // query 0 has only met hidden keys so far

      const std::string after = fmt::format(" after {} keys with scores near {}", seen, offset);
      const Tensor so_far = scores.slice(1, 0, seen);
      const Tensor weights = sg::softmax(so_far, 1);
      expect_close(running.peak, sg::amax(so_far, 1, true), "the peak" + after, 0);
      expect_close(running.sum, 1 / sg::amax(weights, 1, true), "the sum" + after);
      expect_close(running.total / running.sum, sg::matmul(weights, values.slice(0, 0, seen)),
                   "total / sum" + after);
    }
  }
}

void check_scores() {
  for (const bool causal : {false, true}) {
    const Case test{.queries = 11, .keys = 14, .tile = 4, .causal = causal};
    const Attention attention = test.inputs();
    const Tensor expected = all_scores(attention);
    for (const std::int64_t i : {0, 4, 5, 8})
      for (const std::int64_t j : {0, 3, 4, 12}) {
        expect_close(tile_scores(attention, i, j, 4),
                     expected.slice(0, i, i + 4).slice(1, j, j + 4),
                     fmt::format("the tile at query {} and key {}, of {},", i, j, test.name()));
      }
    expect_unchanged(attention, test);
  }
}

void check_forward() {
  for (const Case& test : cases()) {
    const Attention attention = test.inputs();
    Result yours;
    const Cost spent = cost_of([&] { yours = tiled_forward(attention, test.tile); });
    expect_unchanged(attention, test);
    const Result expected = plain_forward(attention);
    expect_close(yours.out, expected.out, "out for " + test.name(), 1e-3);
    expect_close(yours.lse, expected.lse, "lse for " + test.name());
    expect_tiled(spent, test, features + value_features);
  }
}

void check_backward() {
  for (const Case& test : cases()) {
    if (test.keys == 1) continue;  // the gradients of q and k would be nothing but rounding
    const Attention attention = test.inputs();
    const Result saved = plain_forward(attention);
    const Tensor grad = test.grad();
    const Tensor original = sg::cat({saved.out, saved.lse, grad}, 1);
    Gradients yours;
    const Cost spent = cost_of([&] { yours = tiled_backward(attention, saved, grad, test.tile); });
    expect_unchanged(attention, test);
    expect(sg::all(sg::cat({saved.out, saved.lse, grad}, 1) == original).item<bool>(),
           "tiled_backward changed `saved` or `grad`");
    const Gradients expected = plain_backward(test);
    expect_close(yours.v, expected.v, "the gradient of v for " + test.name(), 2e-3);
    expect_close(yours.q, expected.q, "the gradient of q for " + test.name(), 2e-3);
    expect_close(yours.k, expected.k, "the gradient of k for " + test.name(), 2e-3);
    expect_tiled(spent, test, 3 * features + 2 * value_features);
  }
}

void measure() {
  fmt::print("Forward's peak memory in kB, with tiles of 64, and the work of a causal forward\n");
  fmt::print("length     plain     tiled   causal / full\n");
  for (const std::int64_t length : {128, 256, 512, 1024}) {
    Attention attention = Case{.queries = length, .keys = length}.inputs();
    const Cost plain = cost_of([&] { plain_forward(attention); });
    const Cost tiled = cost_of([&] { tiled_forward(attention, 64); });
    attention.causal = true;
    const Cost causal = cost_of([&] { tiled_forward(attention, 64); });
    fmt::print("{:6}{:10.0f}{:10.0f}{:16.2f}\n", length, kilobytes(plain.peak_bytes),
               kilobytes(tiled.peak_bytes), 1.0 * causal.multiply_adds / tiled.multiply_adds);
  }
}

}  // namespace

Tensor product(const Tensor& a, const Tensor& b) {
  expect(a.dim() == 2 && b.dim() == 2, "product takes two matrices");
  cost.multiply_adds += a.numel() * b.size(1);
  cost.longest_side = std::max({cost.longest_side, a.size(0), a.size(1), b.size(1)});
  return sg::matmul(a, b);
}

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"absorb", check_absorb},
                     {"scores", check_scores},
                     {"forward", check_forward},
                     {"backward", check_backward}},
                    measure);
}
