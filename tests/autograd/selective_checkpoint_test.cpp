#include "support/checks.h"

namespace {

using namespace support;
using sg::Recompute;
using sg::Tensor;

/// The gradients of a function of one tensor and a weight, without a checkpoint or under a policy.
std::vector<Tensor> gradients_under(std::optional<Recompute> policy,
                                    const std::function<Tensor(Tensor, Tensor)>& function) {
  sg::manual_seed(1);
  const Tensor x = sg::randn({2, 2, 5, 4}).requires_grad_();
  const Tensor weight = sg::randn({4, 4}).requires_grad_();
  const Tensor out = policy ? sg::checkpoint(*policy, function, x, weight) : function(x, weight);
  sg::sin(out).sum().backward({}, {.retain_graph = true});
  out.sum().backward();
  return {x.grad(), weight.grad()};
}

void expect_same_gradients(const std::function<Tensor(Tensor, Tensor)>& function) {
  const std::vector<Tensor> expected = gradients_under({}, function);
  const std::vector<Tensor> actual = gradients_under(Recompute::selective, function);
  for (std::size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i])) << i;
}

TEST(SelectiveCheckpoint, GivesTheSameGradients) {
  expect_same_gradients([](const Tensor& x, const Tensor& weight) {
    const Tensor h = sg::linear(sg::dropout(x, 0.3), weight, {}, sg::Activation::gelu_tanh);
    const Tensor mixed =
        sg::scaled_dot_product_attention(h, x, h, {.dropout_p = 0.2, .is_causal = true});
    const Tensor image = sg::conv2d(mixed, weight.view({2, 2, 2, 2}), {}, {});
    return sg::tanh(sg::matmul(image.transpose(2, 3), sg::linear(mixed, weight).slice(2, 1)));
  });
}

TEST(SelectiveCheckpoint, ComputesAgainWhatTheProgramHasOverwritten) {
  expect_same_gradients([](const Tensor& x, const Tensor& weight) {
    return sg::sin(sg::linear(sg::linear(x, weight).mul_(0.5), weight));
  });
}

TEST(SelectiveCheckpoint, Nests) {
  for (const Recompute policy : {Recompute::full, Recompute::selective}) {
    expect_same_gradients([policy](const Tensor& x, const Tensor& weight) {
      const auto layer = [weight](const Tensor& h) { return sg::sin(sg::linear(h, weight)); };
      return layer(sg::checkpoint(policy, layer, layer(x)));
    });
  }
}

TEST(SelectiveCheckpoint, KeepsTheProductsAndNothingElse) {
  const Tensor x = sg::randn({64, 16}).requires_grad_();
  const Tensor weight = sg::randn({16, 16}).requires_grad_();
  const auto function = [&](const Tensor& input) {
    return sg::sin(sg::linear(sg::sin(sg::cos(input)), weight)).sum();
  };
  const auto kept_by = [&](Recompute policy) {
    const std::int64_t before = sg::memory_stats().live_bytes;
    const Tensor loss = sg::checkpoint(policy, function, x);
    return (sg::memory_stats().live_bytes - before) / (4 * x.numel());
  };
  EXPECT_EQ(kept_by(Recompute::full), 0);
  EXPECT_EQ(kept_by(Recompute::selective), 1);
}

TEST(SelectiveCheckpoint, DoesNotMultiplyAgain) {
  const Tensor x = sg::ones({1, 2}).requires_grad_();
  const auto gradient_under = [&](Recompute policy) {
    // The weight changes between the two runs, which shows only if the product is computed again.
    const auto function = [](const Tensor& input) {
      const Tensor weight = sg::full({1, 2}, sg::is_recomputing() ? 2.0 : 1.0);
      return sg::pow(sg::linear(input, weight), 2).sum();
    };
    return sg::autograd::grad({sg::checkpoint(policy, function, x)}, {x})[0][0][0].item();
  };
  EXPECT_EQ(gradient_under(Recompute::full), 2 * 4 * 2);
  EXPECT_EQ(gradient_under(Recompute::selective), 2 * 2 * 2);
}

}  // namespace
