// What users build on: hooks, gradient destinations, their own ops, and gradcheck.
#include "support/checks.h"

namespace {

using sg::Tensor;
using sg::autograd::Backward;
using sg::autograd::Op;
using support::close;
using support::fails_with;

Tensor leaf(const sg::detail::Literal& values) { return sg::tensor(values).requires_grad_(); }

TEST(GradientHook, HooksReplaceTheWholeGradientInOrder) {
  const Tensor x = leaf(3.0);
  x.set_grad(sg::tensor(1000.0));
  x.register_hook([](const Tensor& grad) { return grad + 1; });
  x.register_hook([](const Tensor& grad) { return grad.to(sg::float64) * 10; });
  (x * x + x).backward();
  EXPECT_TRUE(support::identical(x.grad(), sg::tensor(1080.0)));
}

TEST(GradientHook, CanBeRemovedEvenByItself) {
  const Tensor x = leaf(0.0);
  const Tensor y = x + 1;
  sg::HookHandle once;
  once = y.register_hook([&](const Tensor& grad) {
    once.remove();
    return grad * 10;
  });
  x.register_hook([](const Tensor& grad) { return grad * 1000; }).remove();
  y.backward({}, {.retain_graph = true});
  y.backward();
  once.remove();
  EXPECT_EQ(x.grad().item(), 11);
}

TEST(GradientHook, RefusesAWrongShapeOrATensorWithoutGradient) {
  const Tensor x = leaf({1.0, 2.0});
  x.register_hook([](const Tensor& grad) { return grad.sum(); });
  EXPECT_TRUE(fails_with([&] { x.sum().backward(); }, {"register_hook", "[]", "[2]"}));
  EXPECT_TRUE(fails_with([&] { x.detach().register_hook(sg::neg); }, {"needs no gradient"}));
}

TEST(PostAccumulateHook, RunsOncePerPassAsSoonAsItsLeafIsComplete) {
  const Tensor early = leaf(2.0);
  const Tensor late = leaf(3.0);
  std::vector<double> seen;
  const sg::HookHandle handle = late.register_post_accumulate_grad_hook([&] {
    seen.push_back(late.grad().item());
    EXPECT_FALSE(early.grad().defined());
  });
  const auto loss = [&] { return early * 5 * late * late; };
  sg::autograd::grad({loss()}, {late});
  loss().backward();
  handle.remove();
  loss().backward();
  EXPECT_THAT(seen, testing::ElementsAre(60));
}

TEST(BackwardEnd, CallbacksRunLastInOrderAndMayQueueMore) {
  const Tensor x = leaf(1.0);
  const Tensor y = x * 2;
  std::string order;
  x.register_post_accumulate_grad_hook([&] { order += "leaf "; });
  y.register_hook([&](const Tensor&) {
    sg::autograd::on_backward_end([&] {
      sg::autograd::on_backward_end([&] { order += "third"; });
      order += "first ";
    });
    sg::autograd::on_backward_end([&] { order += "second "; });
    return Tensor();
  });
  y.backward();
  EXPECT_EQ(order, "leaf first second third");
}

TEST(BackwardEnd, AFailedPassDropsItsCallbacksAndRestoresTheModes) {
  const Tensor x = leaf(1.0);
  const auto calls = std::make_shared<int>(0);
  x.register_post_accumulate_grad_hook([&] {
    sg::autograd::on_backward_end([calls] { ++*calls; });
    throw sg::Error("hook failed");
  });
  EXPECT_TRUE(fails_with([&] { x.backward(); }, {"hook failed"}));
  EXPECT_EQ(*calls, 0);
  EXPECT_EQ(calls.use_count(), 1);
  EXPECT_TRUE(sg::is_grad_enabled());
  EXPECT_TRUE(fails_with([] { sg::autograd::on_backward_end([] {}); }, {"no backward pass"}));
}

TEST(BackwardEnd, APassInsideAHookHasItsOwnEnd) {
  const Tensor outer = leaf(1.0);
  const Tensor inner = leaf(1.0);
  std::string order;
  inner.register_post_accumulate_grad_hook(
      [&] { sg::autograd::on_backward_end([&] { order += "inner "; }); });
  outer.register_post_accumulate_grad_hook([&] {
    sg::autograd::on_backward_end([&] { order += "outer"; });
    inner.backward();
    order += "between ";
  });
  outer.backward();
  EXPECT_EQ(order, "inner between outer");
}

TEST(SavedTensorHooks, MoveSavedTensorsOutOfTheAllocator) {
  const Tensor x = leaf({0.0, 1.0});
  const std::int64_t start = sg::memory_stats().live_bytes;
  Tensor loss;
  {
    const sg::SavedTensorHooks offload([](const Tensor& saved) {
      return [values = saved.to_vector<float>()] { return sg::from_data(values); };
    });
    loss = sg::exp(x * 2).sum();
  }
  EXPECT_EQ(sg::memory_stats().live_bytes - start, 4);
  loss.backward();
  EXPECT_TRUE(close(x.grad(), sg::tensor({2.0, 14.778112})));
}

TEST(SavedTensorHooks, MustGiveBackTheShapeAndDtypeThatTheyTook) {
  const Tensor x = leaf({{1.0, 2.0}, {3.0, 4.0}});
  const auto restoring = [&](const Tensor& restored) {
    return [=] {
      const sg::SavedTensorHooks hooks([=](const Tensor&) { return [=] { return restored; }; });
      sg::matmul(x, x).sum().backward();
    };
  };
  EXPECT_TRUE(fails_with(restoring(sg::ones({1, 2})), {"SavedTensorHooks", "[2, 2]", "[1, 2]"}));
  EXPECT_TRUE(fails_with(restoring(x.to(sg::bfloat16)), {"float32", "bfloat16"}));
}

TEST(GradientDestination, IsOverwrittenFirstAndAddedToAfterwards) {
  const Tensor bucket = sg::full({4}, 99.0);
  const Tensor weight = leaf({{1.0, 1.0}});
  weight.set_grad_destination(bucket.slice(0, 1, 3).view({1, 2}));
  const auto pass = [&] { sg::linear(sg::tensor({{2.0, 3.0}}), weight).backward(); };
  EXPECT_FALSE(weight.grad().defined());
  pass();
  EXPECT_TRUE(close(bucket, sg::tensor({99.0, 2.0, 3.0, 99.0})));
  weight.register_hook(sg::abs);
  pass();
  EXPECT_TRUE(close(bucket, sg::tensor({99.0, 4.0, 6.0, 99.0})));
  weight.set_grad({});
  pass();
  bucket.mul_(10);
  EXPECT_TRUE(close(weight.grad(), sg::tensor({{20.0, 30.0}})));
}

TEST(GradientDestination, AProductWritesToItWithoutACopy) {
  const Tensor weight = sg::ones({100, 100}, {.requires_grad = true});
  weight.set_grad_destination(sg::empty({100, 100}));
  const Tensor loss = sg::linear(sg::ones({1, 100}), weight).sum();
  sg::reset_peak_memory_stats();
  const std::int64_t start = sg::memory_stats().live_bytes;
  loss.backward();
  EXPECT_LT(sg::memory_stats().peak_bytes - start, 4 * weight.numel());
  EXPECT_TRUE(close(weight.grad(), weight));
}

TEST(GradientDestination, TakesOverAGradientAndGivesItBack) {
  const Tensor x = leaf({1.0, 2.0});
  const Tensor buffer = sg::zeros({2}, {.dtype = sg::float64});
  (x * x).sum().backward();
  x.set_grad_destination(buffer);
  x.set_grad_destination({});
  x.sum().backward();
  EXPECT_TRUE(close(buffer, sg::tensor({2.0, 4.0})));
  EXPECT_TRUE(support::identical(x.grad(), sg::tensor({3.0, 5.0})));
  EXPECT_TRUE(fails_with([&] { x.set_grad_destination(sg::zeros({3})); }, {"[2]", "[3]"}));
  EXPECT_TRUE(fails_with([&] { x.set_grad_destination(sg::zeros({4}).slice(0, 0, 4, 2)); },
                         {"contiguous"}));
}

/// x³, with a backward that is right if `factor` is 3.
Tensor cube(const Tensor& x, double factor = 3) {
  Op op("cube", {x});
  op.save({x});
  return op.finish(x * x * x, [factor](Backward& back) {
    back.add_grad(0, back.grad() * factor * sg::pow(back.saved(0), 2));
  });
}

Tensor reverse_gradient(const Tensor& x) {
  Op op("reverse_gradient", {x});
  return op.finish(x, [](Backward& back) { back.add_grad(0, -back.grad()); });
}

TEST(CustomOp, UsesItsOwnBackwardAndNotThatOfItsParts) {
  const Tensor x = leaf({1.0, 2.0});
  cube(x, 5).sum().backward();
  EXPECT_TRUE(close(x.grad(), sg::tensor({5.0, 20.0})));
  EXPECT_FALSE(cube(x.detach()).requires_grad());
}

TEST(CustomOp, MayHaveAbsentInputsAndUnusedOrIntegerOutputs) {
  const Tensor x = leaf(1.0);
  Op op("fan_out", {Tensor(), x, sg::ones({})});
  EXPECT_TRUE(!op.needs_grad(0) && op.needs_grad(1) && !op.needs_grad(2));
  const std::vector<Tensor> outputs =
      op.finish(std::vector{x * 2, sg::arange(2), x * 3}, [](Backward& back) {
        EXPECT_FALSE(back.has_grad(0));
        back.add_grad(0, back.grad(2));
        back.add_grad(1, back.grad(0) * 2 + back.grad(2) * 3);
      });
  EXPECT_FALSE(outputs[1].requires_grad());
  outputs[2].backward();
  EXPECT_EQ(x.grad().item(), 3);
}

TEST(CustomOp, ReturningItsInputGivesAViewWithItsOwnHistory) {
  const Tensor x = leaf(1.0);
  const Tensor y = reverse_gradient(x);
  EXPECT_TRUE(fails_with([&] { y.mul_(2); }, {"mul_", "view"}));
  (y * 3 + x).backward();
  EXPECT_TRUE(x.is_leaf());
  EXPECT_EQ(x.grad().item(), -2);
}

TEST(CustomOp, MistakesInBackwardNameTheOp) {
  const auto with_backward = [](const std::function<void(Backward&)>& backward) {
    return [=] {
      const Tensor x = leaf({1.0, 2.0});
      Op op("mine", {x});
      op.finish(x.sum(), backward).backward();
    };
  };
  EXPECT_TRUE(fails_with(with_backward([](Backward& b) { b.add_grad(0, sg::ones({3})); }),
                         {"mine", "[3]", "[2]"}));
  EXPECT_TRUE(fails_with(with_backward([](Backward& b) { b.saved(0); }), {"mine", "saved"}));
  EXPECT_TRUE(fails_with(with_backward([](Backward& b) { b.grad(1); }), {"mine", "output 1"}));
  EXPECT_TRUE(fails_with(with_backward([](Backward& b) { b.needs_grad(1); }), {"mine", "input 1"}));
}

TEST(CustomOp, AnErrorInForwardRestoresTheModes) {
  const auto broken = [] {
    const Op op("broken", {leaf(1.0)});
    sg::ones({2}).view({3});
  };
  EXPECT_TRUE(fails_with(broken, {"view"}));
  EXPECT_TRUE(sg::is_grad_enabled());
}

TEST(Gradcheck, PassesARightBackwardAndPointsAtAWrongOne) {
  const auto check = [](double factor, sg::DType dtype) {
    const Tensor x = sg::tensor({0.0, 2.0}, {.dtype = dtype, .requires_grad = true});
    sg::autograd::gradcheck([&](const auto& in) { return cube(in[0], factor); }, {x});
  };
  EXPECT_NO_THROW(check(3, sg::float64));
  EXPECT_TRUE(fails_with([&] { check(2, sg::float64); }, {"element 1 of input 0", "gives 8"}));
  EXPECT_TRUE(fails_with([&] { check(NAN, sg::float64); }, {"nan"}));
  EXPECT_TRUE(fails_with([&] { check(3, sg::float32); }, {"float64"}));
}

TEST(Gradcheck, ReplaysRandomNumbersAndNoticesALostHistory) {
  const Tensor x = sg::ones({8}, {.dtype = sg::float64, .requires_grad = true});
  EXPECT_NO_THROW(sg::autograd::gradcheck([](const auto& in) { return sg::dropout(in[0]); }, {x}));
  EXPECT_TRUE(fails_with(
      [&] { sg::autograd::gradcheck([](const auto& in) { return in[0].detach() * 2; }, {x}); },
      {"backward gives 0"}));
}

}  // namespace
