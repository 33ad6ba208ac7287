// Statistics of the random ops. Seeds are fixed, and bounds are five standard errors.

#include <cmath>
#include <numbers>

#include "ops/devices.h"
#include "ops/threads.h"
#include "support/checks.h"

namespace {

using sg::Tensor;

constexpr std::int64_t draws = 200001;

void expect_frequency(const Tensor& happened, double probability) {
  const auto trials = static_cast<double>(happened.numel());
  EXPECT_NEAR(happened.sum().item() / trials, probability,
              5 * std::sqrt(probability * (1 - probability) / trials));
}

class Statistics : public testing::Test {
  void SetUp() override { sg::manual_seed(7); }
};

TEST_F(Statistics, rand_is_uniform_and_below_one) {
  const Tensor x = sg::rand({draws});
  for (const double bound : {0.0, 0.001, 0.3, 0.5, 0.99, 1.0}) expect_frequency(x < bound, bound);
  for (const int lag : {1, 2, 4, 1024})
    expect_frequency((x.slice(0, lag) < 0.5) & (x.slice(0, 0, -lag) < 0.5), 0.25);
  for (const sg::DType dtype : {sg::float16, sg::bfloat16})
    EXPECT_LT(sg::max(sg::rand({draws}, {.dtype = dtype})).item(), 1);
}

TEST_F(Statistics, randn_is_normal) {
  const Tensor x = sg::randn({draws});
  for (const double bound : {-3.0, -1.0, 0.0, 0.5, 2.0})
    expect_frequency(x < bound, std::erfc(-bound / std::numbers::sqrt2) / 2);
  expect_frequency(x.slice(0, 1) * x.slice(0, 0, -1) > 0, 0.5);
  EXPECT_NEAR(sg::var(x).item(), 1, 5 * std::sqrt(2.0 / draws));
}

TEST_F(Statistics, randint_covers_its_range_evenly) {
  const Tensor x = sg::randint(-2, 3, {draws});
  for (int value = -3; value <= 3; ++value)
    expect_frequency(x == value, std::abs(value) < 3 ? 0.2 : 0);
  expect_frequency(sg::randint(0, 1LL << 32, {draws}) < (1LL << 30), 0.25);
}

TEST_F(Statistics, multinomial_follows_the_weights) {
  const Tensor weights = sg::tensor({1.0, 0.0, 3.0, 6.0});
  const Tensor replaced = sg::multinomial(weights, draws, true);
  for (int i = 0; i < 4; ++i) expect_frequency(replaced == i, weights[i].item() / 10);

  const Tensor pairs = sg::multinomial(weights.expand({50000, 4}), 2);
  const Tensor first = pairs.select(1, 0);
  const Tensor second = pairs.select(1, 1);
  expect_frequency(first == second, 0);
  expect_frequency((first == 3) & (second == 2), 0.6 * 3 / 4);
  expect_frequency((first == 0) & (second == 3), 0.1 * 6 / 9);
}

TEST_F(Statistics, dropout_scales_what_it_keeps_forward_and_backward) {
  const Tensor x = sg::ones({draws}, {.requires_grad = true});
  const Tensor y = sg::dropout(x, 0.75);
  expect_frequency(y == 4, 0.25);
  expect_frequency((y == 4) | (y == 0), 1);
  expect_frequency((y == 4) & (sg::dropout(x, 0.75) == 4), 0.25 * 0.25);
  y.sum().backward();
  EXPECT_TRUE(support::identical(x.grad(), y));
}

TEST_F(Statistics, manual_seed_replays_on_any_device_and_thread_count) {
  const auto sample = [](std::uint64_t seed, sg::Device device, int count) {
    const op_tests::Threads threads(count);
    sg::manual_seed(seed);
    const Tensor uniform = sg::rand({20001}, {.device = device});
    const Tensor normal = sg::randn({20001}, {.device = device});
    return sg::cat({uniform, sg::dropout(normal)});
  };
  const Tensor expected = sample(1, sg::cpu, 1);
  for (const sg::Device device : op_tests::devices()) {
    EXPECT_TRUE(support::close(sample(1, device, 2), expected, device == sg::cpu ? 0 : 1e-5));
  }
  EXPECT_FALSE(support::close(sample(2, sg::cpu, 1), expected));
}

}  // namespace
