// Results that exist although a step of the textbook formula overflows, vanishes or is undefined.

#include <cmath>

#include "support/checks.h"

namespace {

using sg::Tensor;
using support::close;

TEST(Extremes, NormsOfHugeAndTinyNumbersAreExact) {
  for (const double unit : {1e20, 1e-25, 1e37, 1e-38, 1.0}) {
    const Tensor x = sg::tensor({3 * unit, -4 * unit}, {.requires_grad = true});
    const Tensor length = sg::norm(x);
    length.backward();
    EXPECT_NEAR(length.item() / unit, 5, 1e-5);
    EXPECT_TRUE(close(x.grad(), sg::tensor({0.6, -0.8})));
    EXPECT_NEAR(sg::norm(x, 20).item() / unit, std::pow(std::pow(3, 20) + std::pow(4, 20), 0.05),
                1e-5);
  }
  const Tensor rows =
      sg::tensor({{3e200, 4e200}, {3e-200, 4e-200}, {0.0, 0.0}}, {.dtype = sg::float64});
  EXPECT_TRUE(close(sg::norm(rows, 2, 1) / sg::tensor({1e200, 1e-200, 1.0}, {.dtype = sg::float64}),
                    sg::tensor({5.0, 5.0, 0.0}), 1e-12));
}

TEST(Extremes, AClassThatIsRuledOutAndNotWantedCostsNothing) {
  const std::vector<std::function<Tensor(const Tensor&)>> losses{
      [](const Tensor& x) { return sg::cross_entropy(x, sg::tensor({{1.0, 0.0}})); },
      [](const Tensor& x) { return sg::cross_entropy(x, sg::tensor({0})); },
      [](const Tensor& x) { return sg::composite::cross_entropy(x, sg::tensor({0})); },
      [](const Tensor& x) {
        return sg::binary_cross_entropy_with_logits(x + 200, sg::tensor({{1.0, 0.0}}));
      }};
  for (const auto& loss_of : losses) {
    const Tensor logits = sg::tensor({{0.0F, -INFINITY}}, {.requires_grad = true});
    const Tensor loss = loss_of(logits);
    loss.backward();
    EXPECT_EQ(loss.item(), 0);
    EXPECT_TRUE(close(logits.grad(), sg::zeros({1, 2})));
  }
  EXPECT_EQ(sg::cross_entropy(sg::tensor({{0.0F, -INFINITY}}), sg::tensor({{0.5, 0.5}})).item(),
            INFINITY);
}

}  // namespace
