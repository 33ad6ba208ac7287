#include "support/checks.h"

namespace {

namespace nn = sg::nn;
using sg::Tensor;
using support::fails_with;
using support::identical;

using Block = nn::Handle<nn::Sequential>;
using Forward = std::function<Tensor(const Block&, const Tensor&)>;

Tensor plain(const Block& block, const Tensor& x) { return block(x); }
Tensor checkpointed(const Block& block, const Tensor& x) { return sg::checkpoint(block, x); }

/// The output, the gradients, and random numbers from before and after backward.
std::vector<Tensor> outcome(const Forward& forward, sg::DType precision, bool frozen_embedding) {
  sg::manual_seed(3);
  const auto embedding = nn::make<nn::Embedding>(5, 16);
  const Block block = nn::make<nn::Sequential>(
      nn::make<nn::TransformerEncoderLayer>(
          16, 2, nn::TransformerEncoderLayerOptions{.dim_feedforward = 32, .dropout = 0.5}),
      nn::make<nn::Dropout>(0.5), nn::make<nn::Linear>(16, 16));
  embedding->requires_grad_(!frozen_embedding);
  Tensor y;
  {
    const sg::Autocast autocast(precision);
    y = forward(block, embedding(sg::tensor({{0, 3, 4}, {1, 1, 2}})));
  }
  std::vector<Tensor> results{y, sg::rand({8})};
  (y * y).sum().backward();
  results.push_back(sg::rand({8}));
  for (const Tensor& parameter : block.parameters()) results.push_back(parameter.grad());
  if (!frozen_embedding) results.push_back(embedding->weight.grad());
  return results;
}

void expect_same_outcome(const Forward& actual, const Forward& expected,
                         sg::DType precision = sg::float32, bool frozen_embedding = false) {
  const std::vector<Tensor> got = outcome(actual, precision, frozen_embedding);
  const std::vector<Tensor> wanted = outcome(expected, precision, frozen_embedding);
  for (std::size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(identical(got[i], wanted[i])) << i;
}

TEST(Checkpoint, ReplaysDropoutAndLeavesLaterRandomNumbersAlone) {
  expect_same_outcome(checkpointed, plain);
}

TEST(Checkpoint, GivesGradientsAfterAFrozenEmbedding) {
  expect_same_outcome(checkpointed, plain, sg::float32, true);
}

TEST(Checkpoint, RestoresAutocastForABackwardOutsideIt) {
  expect_same_outcome(checkpointed, plain, sg::bfloat16);
  expect_same_outcome(checkpointed, plain, sg::float16);
}

TEST(Checkpoint, NestsAndSharesABlock) {
  const auto inner = [](const Block& block, const Tensor& x) {
    return checkpointed(block, sg::tanh(checkpointed(block, x)));
  };
  expect_same_outcome(
      [&](const Block& block, const Tensor& x) { return sg::checkpoint(inner, block, x); },
      [](const Block& block, const Tensor& x) { return block(sg::tanh(block(x))); });
}

TEST(Checkpoint, KeepsOnlyTheInputsAndOneBlockAtATime) {
  constexpr std::int64_t bytes = 4000;
  const auto block = [](Tensor h) {
    for (int layer = 0; layer < 10; ++layer) h = sg::tanh(h);
    return h;
  };
  const Tensor x = sg::ones({1000}, {.requires_grad = true});
  const std::int64_t start = sg::memory_stats().live_bytes;
  sg::reset_peak_memory_stats();
  Tensor y = x;
  for (int i = 0; i < 8; ++i) y = sg::checkpoint(block, y);
  EXPECT_EQ(sg::memory_stats().live_bytes - start, 8 * bytes);
  y = y.sum();
  y.backward();
  EXPECT_LE((sg::memory_stats().peak_bytes - start) / bytes, 7 + 10 + 2);  // 80 without
  EXPECT_EQ(sg::memory_stats().live_bytes - start, bytes + 4);
}

TEST(Checkpoint, RunsOnceMorePerBackwardAndNeverWithoutOne) {
  int runs = 0;
  const auto both = [&](const Tensor& h, double factor) {
    ++runs;
    return std::pair(h * h * factor, h * h * h);
  };
  const Tensor x = sg::tensor(2.0).requires_grad_();
  const auto [square, cube] = sg::checkpoint(both, x, 5.0);
  const Tensor y = square + cube;
  EXPECT_EQ(runs, 1);
  y.backward({}, {.retain_graph = true});
  EXPECT_EQ(runs, 2);
  EXPECT_EQ(sg::autograd::grad({y}, {x})[0].item(), 32);
  EXPECT_EQ(runs, 3);
  EXPECT_EQ(x.grad().item(), 32);
  const sg::NoGrad no_grad;
  EXPECT_FALSE(sg::checkpoint(both, x, 5.0).first.requires_grad());
  EXPECT_EQ(runs, 4);
}

TEST(Checkpoint, RefusesAnInputOrAWeightThatHasChanged) {
  const Tensor x = sg::ones({2}, {.requires_grad = true});
  const Tensor weight = sg::ones({2});
  const auto function = [=](const Tensor& h) { return ((h + 1) * weight).sum(); };
  for (const Tensor& changed : {x, weight}) {
    const Tensor y = sg::checkpoint(function, x);
    changed.detach().add_(1);
    EXPECT_TRUE(fails_with([&] { y.backward(); }, {"changed in place"}));
  }
}

TEST(Checkpoint, RefusesAFunctionThatTakesAnotherPath) {
  const auto second_time = [](const std::function<Tensor(const Tensor&)>& other) {
    return [=] {
      int runs = 0;
      const auto fickle = [&](const Tensor& h) { return runs++ == 0 ? sg::exp(h) : other(h); };
      sg::checkpoint(fickle, sg::ones({2}, {.requires_grad = true})).sum().backward();
    };
  };
  EXPECT_TRUE(fails_with(second_time([](const Tensor& h) { return sg::exp(h[0]); }),
                         {"another path", "[]", "[2]"}));
  EXPECT_TRUE(
      fails_with(second_time([](const Tensor& h) { return h; }), {"another path", "0 tensors"}));
}

}  // namespace
