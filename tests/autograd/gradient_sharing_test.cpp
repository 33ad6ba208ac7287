// What users' backward functions and hooks may do with the gradients that they get.

#include "support/checks.h"

namespace {

using namespace support;
using sg::Tensor;
using sg::autograd::Backward;

Tensor doubled(const Tensor& x, const std::function<void(Backward&)>& backward) {
  sg::autograd::Op op("doubled", {x});
  return op.finish(x * 2, backward);
}

TEST(Gradcheck, CatchesABackwardThatIgnoresItsGradientOrItsSign) {
  const Tensor x = sg::tensor(0.5, {.dtype = sg::float64, .requires_grad = true});
  const auto check = [&](const std::function<void(Backward&)>& backward) {
    sg::autograd::gradcheck([&](const auto& at) { return doubled(at[0], backward); }, {x});
  };
  EXPECT_NO_THROW(check([](Backward& back) { back.add_grad(0, back.grad() * 2); }));
  EXPECT_TRUE(fails_with(
      [&] { check([](Backward& back) { back.add_grad(0, sg::full({}, 2.0)); }); }, {"gradcheck"}));
  EXPECT_TRUE(
      fails_with([&] { check([](Backward& back) { back.add_grad(0, sg::abs(back.grad()) * 2); }); },
                 {"gradcheck"}));
}

TEST(Backward, MayOverwriteAGradientThatAlsoFlowsElsewhere) {
  const std::vector<std::function<Tensor(const Tensor&)>> doublers{
      [](const Tensor& x) {
        return doubled(x, [](Backward& back) { back.add_grad(0, back.grad().mul_(2)); });
      },
      [](const Tensor& x) {
        return doubled(x, [](Backward& back) {
          for (const Tensor& element : back.grad().unbind()) element.mul_(2);
          back.add_grad(0, back.grad());
        });
      },
      [](const Tensor& x) {
        Tensor y = x.clone();
        y.register_hook([](const Tensor& grad) { return grad.mul_(2); });
        return y;
      }};
  for (const auto& doubler : doublers) {
    const Tensor a = sg::ones({2}, {.requires_grad = true});
    const Tensor b = sg::ones({2}, {.requires_grad = true});
    const Tensor seed = sg::tensor({1.0, 3.0});
    const Tensor other = b.clone();
    (doubler(a) + other).backward(seed);
    EXPECT_TRUE(close(a.grad(), sg::tensor({2.0, 6.0})));
    EXPECT_TRUE(close(b.grad(), sg::tensor({1.0, 3.0})));
    EXPECT_TRUE(close(seed, sg::tensor({1.0, 3.0})));
  }
}

TEST(Backward, MayNotOverwriteAGradientThatItHasHandedOn) {
  const Tensor a = sg::ones({2}, {.requires_grad = true});
  const Tensor x = a * 1;
  const Tensor y = a * 3;
  sg::autograd::Op both("weighted_sum", {x, y});
  const Tensor z = both.finish(2 * x + y, [](Backward& back) {
    back.add_grad(1, back.grad());
    back.add_grad(0, back.grad().mul_(2));
  });
  EXPECT_TRUE(fails_with([&] { z.sum().backward(); }, {"weighted_sum", "after add_grad"}));
}

TEST(Checkpoint, TellsAFunctionWhenItRunsAgain) {
  std::vector<bool> answers;
  const auto function = [&](const Tensor& x) {
    answers.push_back(sg::is_recomputing());
    return sg::sin(x);
  };
  sg::checkpoint(function, sg::ones({}, {.requires_grad = true})).backward();
  EXPECT_THAT(answers, testing::ElementsAre(false, true));
  EXPECT_FALSE(sg::is_recomputing());
}

}  // namespace
