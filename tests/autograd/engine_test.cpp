#include "support/checks.h"

namespace {

using sg::Tensor;
using support::close;
using support::fails_with;

Tensor leaf(const sg::detail::Literal& values) { return sg::tensor(values).requires_grad_(); }

TEST(Engine, SumsBothSidesOfADiamondBeforeGoingOn) {
  const Tensor x = leaf({1.0, 2.0});
  const Tensor top = x * x;
  int visits = 0;
  top.register_hook([&](const Tensor& grad) {
    ++visits;
    EXPECT_TRUE(close(grad, sg::tensor({5.0, 11.0})));
    return Tensor();
  });
  (top * 3 + top * top).sum().backward();
  EXPECT_EQ(visits, 1);
  EXPECT_TRUE(close(x.grad(), sg::tensor({10.0, 44.0})));
  EXPECT_FALSE(top.grad().defined());
}

TEST(Engine, VisitsAStackOfDiamondsOnceEach) {
  const Tensor x = leaf(1.0);
  Tensor y = x;
  for (int level = 0; level < 100; ++level) y = y + y;
  y.backward();
  EXPECT_EQ(x.grad().item(), 0x1p100);
}

TEST(Engine, RunsOpsInReverseOrderOfCreation) {
  const Tensor x = leaf(1.0);
  std::string order;
  const auto noted = [&](char name, const Tensor& y) {
    y.register_hook([&order, name](const Tensor&) {
      order += name;
      return Tensor();
    });
    return y;
  };
  const Tensor a = noted('a', x * 2);
  const Tensor b = noted('b', x * 3);
  const Tensor c = noted('c', a * 4);
  const Tensor d = noted('d', x * 5);
  (d + b + c).backward();
  EXPECT_EQ(order, "dcba");
}

TEST(Engine, AccumulatesOverPassesUntilTheGradientIsDropped) {
  const Tensor x = leaf({1.0, 2.0});
  for (int pass = 0; pass < 3; ++pass) (x * x).sum().backward();
  EXPECT_TRUE(close(x.grad(), sg::tensor({6.0, 12.0})));
  x.set_grad({});
  x.sum().backward();
  EXPECT_TRUE(close(x.grad(), sg::ones({2})));
}

TEST(Engine, GradientsShareNoMemoryWithEachOtherOrTheCaller) {
  const Tensor a = leaf({1.0, 2.0});
  const Tensor b = leaf({3.0, 4.0});
  const Tensor seed = sg::ones({2});
  const Tensor u = a * 1;
  const Tensor v = b.view({2});
  ((u + v) + u).backward(seed);
  a.grad().mul_(10);
  b.grad().mul_(7);
  EXPECT_TRUE(close(a.grad(), sg::full({2}, 20.0)));
  EXPECT_TRUE(close(b.grad(), sg::full({2}, 7.0)));
  EXPECT_TRUE(close(seed, sg::ones({2})));
}

TEST(Engine, TakesSeveralOutputsThatDependOnEachOther) {
  const Tensor x = leaf(3.0);
  const Tensor square = x * x;
  sg::autograd::backward({square * 2, square, x, square},
                         {Tensor(), sg::tensor(10.0), sg::tensor(100.0), Tensor()});
  EXPECT_EQ(x.grad().item(), 6 * (2 + 10 + 1) + 100);
}

TEST(Engine, GivesAGradientTheShapeAndDtypeOfItsLeaf) {
  const Tensor x = sg::ones({3, 1}, {.dtype = sg::bfloat16, .requires_grad = true});
  (x * sg::full({2, 3, 4}, 2.0, {.dtype = sg::float64})).sum().backward();
  EXPECT_TRUE(support::identical(x.grad(), sg::full({3, 1}, 16.0, {.dtype = sg::bfloat16})));
}

TEST(Engine, FreesSavedTensorsAsItGoes) {
  constexpr std::int64_t bytes = 4000;
  const Tensor x = sg::zeros({1000}, {.requires_grad = true});
  const std::int64_t start = sg::memory_stats().live_bytes;
  std::vector<std::int64_t> held;
  Tensor y = x;
  for (int layer = 0; layer < 5; ++layer) {
    y = sg::tanh(y);
    y.register_hook([&](const Tensor&) {
      held.push_back((sg::memory_stats().live_bytes - start) / bytes);
      return Tensor();
    });
  }
  y = (y * 2).sum();
  y.backward();
  EXPECT_THAT(held, testing::ElementsAre(6, 5, 4, 3, 2));  // what is still saved, and one gradient
  EXPECT_EQ(sg::memory_stats().live_bytes - start, bytes + 4);
}

TEST(Engine, FreesAGraphThatIsDroppedWithoutBackward) {
  const Tensor x = leaf({1.0, 2.0});
  const std::int64_t start = sg::memory_stats().live_bytes;
  sg::exp(sg::exp(x));  // an op that saves its own result must not own itself
  EXPECT_EQ(sg::memory_stats().live_bytes, start);
}

TEST(Engine, RunsAgainOnlyThroughARetainedGraph) {
  const Tensor x = leaf(3.0);
  const Tensor y = x * x;
  y.backward({}, {.retain_graph = true});
  y.backward();
  EXPECT_EQ(x.grad().item(), 12);
  EXPECT_TRUE(fails_with([&] { y.backward(); }, {"mul", "retain_graph"}));
}

Tensor chain_of_a_million(Tensor y) {
  for (int link = 0; link < 1'000'000; ++link) y = y.transpose(0, 0);
  return y;
}

TEST(Engine, RunsBackwardThroughAMillionOps) {
  const Tensor x = leaf(1.0);
  chain_of_a_million(x * 3).backward();
  EXPECT_EQ(x.grad().item(), 3);
}

TEST(Engine, FreesAMillionOpsWithoutBackward) {
  const Tensor x = leaf(1.0);
  const std::int64_t start = sg::memory_stats().live_bytes;
  chain_of_a_million(sg::exp(x));
  EXPECT_EQ(sg::memory_stats().live_bytes, start);
}

TEST(Engine, FreesALongChainThatIsHeldByClosures) {
  const Tensor x = leaf(1.0);
  const std::int64_t start = sg::memory_stats().live_bytes;
  Tensor y = x;
  for (int link = 0; link < 50'000; ++link)
    y = sg::checkpoint([](const Tensor& h) { return sg::relu(h); }, y);
  y = {};
  EXPECT_EQ(sg::memory_stats().live_bytes, start);
}

TEST(Engine, RefusesWhatItCannotDo) {
  const Tensor x = leaf({1.0, 2.0});
  const Tensor y = x * 2;
  EXPECT_TRUE(fails_with([&] { y.sum().backward({}, {.create_graph = true}); }, {"create_graph"}));
  EXPECT_TRUE(fails_with([&] { sg::autograd::grad({y.sum()}, {x}, {.create_graph = true}); },
                         {"second derivatives"}));
  EXPECT_TRUE(fails_with([&] { y.backward(); }, {"[2]", "needs a gradient to start from"}));
  EXPECT_TRUE(fails_with([&] { y.backward(sg::ones({3})); }, {"[3]", "[2]"}));
  EXPECT_TRUE(fails_with([&] { sg::autograd::backward({y}, {x, x}); }, {"1 outputs but 2"}));
  EXPECT_TRUE(fails_with([&] { y.detach().sum().backward(); }, {"needs no gradient"}));
  EXPECT_TRUE(fails_with([&] { y.requires_grad_(false); }, {"needs a leaf", "mul"}));
  EXPECT_TRUE(fails_with([] { sg::arange(3).requires_grad_(); }, {"int64"}));
  EXPECT_FALSE(x.grad().defined());
}

TEST(Grad, ReturnsTheGradientsOfChosenTensorsAndTouchesNoLeaf) {
  const Tensor x = leaf(2.0);
  const Tensor w = leaf(5.0);
  const Tensor h = x * w;
  const auto grads =
      sg::autograd::grad({h * h + x}, {h, x, x}, {.grad_outputs = {sg::tensor(2.0)}});
  EXPECT_EQ(grads[0].item(), 40);
  EXPECT_EQ(grads[1].item(), 202);
  EXPECT_EQ(grads[2].item(), 202);
  EXPECT_FALSE(x.grad().defined() || w.grad().defined() || grads[0].requires_grad());
}

TEST(Grad, LeavesTheRestOfTheGraphUsable) {
  const Tensor x = leaf(2.0);
  const Tensor below = x * x;
  const Tensor beside = sg::exp(x);
  EXPECT_EQ(sg::autograd::grad({below * below + beside}, {below})[0].item(), 8);
  (below + beside).backward();
  EXPECT_NEAR(x.grad().item(), 4 + 7.389056, 1e-5);
}

TEST(Grad, RefusesAnUnusedInputUnlessAllowed) {
  const Tensor x = leaf({1.0, 2.0});
  const std::vector<Tensor> parts = x.unbind();
  const Tensor y = parts[0] * 3;
  EXPECT_TRUE(fails_with([&] { sg::autograd::grad({y}, parts, {.retain_graph = true}); },
                         {"input 1", "allow_unused"}));
  const auto grads =
      sg::autograd::grad({y}, {parts[0], parts[1], leaf(0.0)}, {.allow_unused = true});
  EXPECT_EQ(grads[0].item(), 3);
  EXPECT_FALSE(grads[1].defined() || grads[2].defined());
}

}  // namespace
