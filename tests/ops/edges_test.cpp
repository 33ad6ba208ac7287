// What the op table's small inputs cannot show: long rows, large integers, and where PyTorch has no
// one answer.

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "ops/devices.h"
#include "support/checks.h"

namespace {

using op_tests::devices;
using sg::Tensor;
using support::close;
using support::identical;
using Integers = std::vector<std::int64_t>;

TEST(Edges, cumsum_is_exact_for_every_length_and_for_large_integers) {
  for (const sg::Device device : devices()) {
    for (std::int64_t n = 1; n < 40; ++n) {
      Integers values(n);
      std::iota(values.begin(), values.end(), (std::int64_t{1} << 56) + 1);
      const Tensor x = sg::from_data(values, {n}, {.device = device});
      std::partial_sum(values.begin(), values.end(), values.begin());
      EXPECT_EQ(sg::cumsum(x, 0).to_vector<std::int64_t>(), values);
    }
  }
}

TEST(Edges, cumsum_of_a_million_is_good_to_the_last_place) {
  const Tensor x = sg::rand({1'000'003});
  std::vector<double> sums = x.to_vector<double>();
  std::partial_sum(sums.begin(), sums.end(), sums.begin());
  EXPECT_TRUE(close(sg::cumsum(x, 0), sg::from_data(sums), 6e-8));
  const Tensor ones = sg::ones({1024}, {.dtype = sg::bfloat16});
  EXPECT_EQ(sg::cumsum(ones, 0)[-1].item(), 1024);
}

TEST(Edges, prod_survives_factors_whose_partial_products_overflow) {
  EXPECT_TRUE(close(sg::prod(sg::tensor({1e30, 1e30, 1e-30, 1e-30})), sg::tensor(1.0)));
  EXPECT_EQ(sg::prod(sg::full({39}, 3)).item<std::int64_t>(), 4'052'555'153'018'976'267);
}

TEST(Edges, sort_keeps_equal_values_in_order) {
  for (const sg::Device device : devices()) {
    const std::int64_t n = device == sg::cpu ? 200'000 : 2500;
    const Tensor x = sg::randint(0, 50, {n}, {.device = device}) + (std::int64_t{1} << 60);
    const Integers keys = x.to_vector<std::int64_t>();
    for (const bool descending : {false, true}) {
      Integers order(n);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {},
                        [&](auto i) { return std::pair(descending ? -keys[i] : keys[i], i); });
      EXPECT_EQ(sg::argsort(x, 0, descending).to_vector<std::int64_t>(), order);
    }
  }
}

TEST(Edges, floor_divide_and_remainder_are_exact_for_large_integers) {
  constexpr std::int64_t least = std::numeric_limits<std::int64_t>::min();
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
  for (const sg::Device device : devices()) {
    const Tensor a = sg::from_data(Integers{most, most, least, least + 1, least}).to(device);
    const Tensor b = sg::from_data(Integers{10, -10, 10, most - 1, -1}).to(device);
    EXPECT_THAT(sg::floor_divide(a, b).to_vector<std::int64_t>(),
                testing::ElementsAre(most / 10, -(most / 10) - 1, least / 10 - 1, -2, least));
    EXPECT_THAT(sg::remainder(a, b).to_vector<std::int64_t>(),
                testing::ElementsAre(7, -3, 2, most - 2, 0));
    EXPECT_TRUE(identical(sg::floor(a), a));
    EXPECT_TRUE(identical(sg::round(a), a));
  }
}

TEST(Edges, integer_powers_are_exact_up_to_the_largest) {
  for (const sg::Device device : devices()) {
    const Tensor bases = sg::from_data(Integers{2, -2, 10, 3}).to(device);
    const Tensor exponents = sg::from_data(Integers{62, 63, 18, 39}).to(device);
    EXPECT_THAT(sg::pow(bases, exponents).to_vector<std::int64_t>(),
                testing::ElementsAre(4611686018427387904, std::numeric_limits<std::int64_t>::min(),
                                     1000000000000000000, 4052555153018976267));
  }
}

TEST(Edges, expm1_erf_elu_and_softplus_keep_small_values) {
  const Tensor tiny = sg::tensor({-1e-20});
  EXPECT_FLOAT_EQ(sg::expm1(tiny).item<float>(), -1e-20F);
  EXPECT_FLOAT_EQ(sg::elu(tiny).item<float>(), -1e-20F);
  EXPECT_FLOAT_EQ(sg::erf(tiny).item<float>(), -1.1283792e-20F);
  EXPECT_FLOAT_EQ(sg::softplus(sg::tensor(-50.0)).item<float>(), 1.9287499e-22F);
}

TEST(Edges, scatter_gives_the_place_and_the_gradient_to_the_last_of_equal_indices) {
  for (const sg::Device device : devices()) {
    const Tensor source = sg::tensor({1.0F, NAN, 3.0F, 4.0F, 5.0F}).to(device).requires_grad_();
    const Tensor result = sg::scatter(sg::full({4}, 9.0, {.device = device}), 0,
                                      sg::tensor({2, 0, 2, 0, 3}).to(device), source);
    EXPECT_TRUE(identical(result, sg::tensor({4.0, 9.0, 3.0, 5.0})));
    result.backward(sg::tensor({10.0, 20.0, 30.0, 40.0}).to(device));
    EXPECT_TRUE(identical(source.grad(), sg::tensor({0.0, 0.0, 30.0, 10.0, 40.0})));
  }
}

TEST(Edges, results_that_change_nothing_are_still_copies) {
  const Tensor x = sg::tensor({{1, 2}});
  for (const Tensor& result :
       {sg::flip(x, {}), sg::repeat(x, {1, 1, 1}), sg::pad(x, {0, 0}), sg::pad(x, {-1, 0}),
        sg::prod(x, 0), sg::cumsum(x, 0), sg::ceil(x)}) {
    result.zero_();
    EXPECT_TRUE(identical(x, sg::tensor({{1, 2}})));
  }
}

TEST(Edges, randperm_draws_every_order_equally_often_and_the_same_on_every_device) {
  sg::manual_seed(3);
  std::map<Integers, int> counts;
  for (int draw = 0; draw < 1200; ++draw) ++counts[sg::randperm(3).to_vector<std::int64_t>()];
  EXPECT_EQ(counts.size(), 6);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 200, 52);  // four deviations
  sg::manual_seed(4);
  const Tensor order = sg::randperm(50);
  sg::manual_seed(4);
  EXPECT_TRUE(identical(sg::randperm(50, {.device = devices()[1]}), order));
}

TEST(Edges, weighted_losses_are_0_where_nothing_counts) {
  const Tensor logits = sg::tensor({{0.0F, -INFINITY}, {1.0F, 2.0F}});
  const Tensor weight = sg::tensor({1.0, 0.0});
  const Tensor targets = sg::tensor({1, -100});
  EXPECT_EQ(sg::cross_entropy(logits, targets, {.weight = weight}).item(), 0);
  EXPECT_EQ(sg::nll_loss(logits, targets, {.weight = weight}).item(), 0);
  const Tensor certain = sg::tensor({INFINITY, -INFINITY});
  EXPECT_EQ(
      sg::binary_cross_entropy_with_logits(certain, weight, {.pos_weight = sg::tensor(0.5)}).item(),
      0);
}

TEST(Edges, modules_pass_on_their_settings_and_move_their_weights) {
  namespace nn = sg::nn;
  const sg::Device device = devices()[1];
  const Tensor x = sg::tensor({{-1.0, 2.0}, {0.5, -3.0}}).to(device);
  EXPECT_TRUE(identical(nn::make<nn::LeakyReLU>(0.5)(x), sg::leaky_relu(x, 0.5)));
  EXPECT_TRUE(identical(nn::make<nn::ELU>(2)(x), sg::elu(x, 2)));
  EXPECT_TRUE(identical(nn::make<nn::Softplus>(2, 3)(x), sg::softplus(x, 2, 3)));

  const auto weights = [] { return sg::tensor({1.0, 3.0}); };
  const auto moved = [&](const auto& module) {
    module->to(device);
    return module;
  };
  const Tensor weight = weights().to(device);
  const Tensor classes = sg::tensor({0, 1}).to(device);
  EXPECT_TRUE(identical(moved(nn::make<nn::CrossEntropyLoss>(
                            sg::CrossEntropyOptions{.weight = weights()}))(x, classes),
                        sg::cross_entropy(x, classes, {.weight = weight})));
  EXPECT_EQ(
      moved(nn::make<nn::NLLLoss>(sg::NLLLossOptions{.weight = weights()}))(x, classes).item(),
      2.5);
  EXPECT_TRUE(
      identical(moved(nn::make<nn::BCEWithLogitsLoss>(sg::BCEOptions{.pos_weight = weights()}))(
                    x, sigmoid(x)),
                sg::binary_cross_entropy_with_logits(x, sigmoid(x), {.pos_weight = weight})));
}

}  // namespace
