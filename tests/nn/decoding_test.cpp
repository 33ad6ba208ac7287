// Rotary positions, the gated network, and attention against a cache.

#include "support/checks.h"

namespace {

using sg::Tensor;
using support::close;
using support::fails_with;

TEST(RotaryEmbedding, TurnsEachPairByItsPositionTimesItsSpeed) {
  const sg::nn::RotaryEmbedding rotary(4, {.theta = 100});
  const Tensor x = sg::tensor({{1.0, 0.0, 0.0, 2.0}}, {.dtype = sg::float64});
  // The second call needs a longer table than the first made.
  for (const std::int64_t position : {3, 5000}) {
    const auto fast = static_cast<double>(position);
    const double slow = fast / 10;
    EXPECT_TRUE(close(
        rotary.forward(x, position),
        sg::tensor({{std::cos(fast), -2 * std::sin(slow), std::sin(fast), 2 * std::cos(slow)}},
                   {.dtype = sg::float64}),
        1e-12));
  }
  const Tensor narrow = rotary.forward(x.to(sg::bfloat16), 5000);
  EXPECT_EQ(narrow.dtype(), sg::bfloat16);
  EXPECT_TRUE(close(narrow, rotary.forward(x, 5000), 0.01));
  EXPECT_TRUE(fails_with([&] { rotary.forward(sg::ones({2, 6})); }, {"positions, 4]", "[2, 6]"}));
}

TEST(GatedMLP, IsSwiGlu) {
  const auto mlp = sg::nn::make<sg::nn::GatedMLP>(3, 5);
  const Tensor x = sg::randn({2, 3});
  const Tensor gate = sg::linear(x, mlp->gate_proj->weight);
  const Tensor hidden = gate / (1 + sg::exp(-gate)) * sg::linear(x, mlp->up_proj->weight);
  EXPECT_TRUE(close(mlp(x), sg::linear(hidden, mlp->down_proj->weight)));
}

TEST(KeyValueCache, GivesCausalAttentionInPiecesOfAnySize) {
  for (const auto& [dtype, tolerance] : {std::pair(sg::float32, 1e-5), {sg::bfloat16, 0.02}}) {
    const Tensor query = sg::randn({2, 6, 50, 20}).to(dtype);
    const Tensor key = sg::randn({2, 2, 50, 20}).to(dtype);
    const Tensor value = sg::randn({2, 2, 50, 7}).to(dtype);
    const Tensor whole = sg::composite::scaled_dot_product_attention(
        query.to(sg::float64), key.to(sg::float64), value.to(sg::float64),
        {.is_causal = true, .enable_gqa = true});
    sg::nn::KeyValueCache cache;
    for (const std::int64_t end : {3, 4, 5, 12, 13, 49, 50}) {
      const auto piece = [&, first = cache.size()](const Tensor& x) {
        return x.slice(2, first, end);
      };
      EXPECT_TRUE(
          close(cache.attend(piece(query), piece(key), piece(value)), piece(whole), tolerance));
    }
  }
}

TEST(KeyValueCache, RefusesGradientsAndAnotherBatchUntilItIsCleared) {
  sg::nn::KeyValueCache cache;
  const auto attend = [&](const Tensor& x) { return cache.attend(x, x, x); };
  EXPECT_TRUE(fails_with([&] { attend(sg::ones({1, 1, 1, 2}).requires_grad_()); }, {"NoGrad"}));
  attend(sg::ones({2, 1, 3, 2}));
  EXPECT_TRUE(fails_with([&] { attend(sg::ones({1, 1, 1, 2})); }, {"does not continue"}));
  EXPECT_EQ(cache.size(), 3);
  cache.clear();
  EXPECT_TRUE(close(attend(sg::full({1, 1, 1, 2}, 4.0)), sg::full({1, 1, 1, 2}, 4.0)));
}

TEST(Attention, OneQueryHasTheGradientsOfThePlainForm) {
  const sg::TensorOptions leaf{.dtype = sg::float64, .requires_grad = true};
  const std::vector<Tensor> inputs{sg::randn({2, 4, 1, 5}, leaf), sg::randn({2, 2, 5, 130}, leaf),
                                   sg::randn({2, 2, 130, 3}, leaf)};
  const auto gradients = [&](auto attention) {
    const Tensor out = attention(inputs[0], inputs[1].transpose(2, 3), inputs[2],
                                 sg::AttentionOptions{.enable_gqa = true});
    return sg::autograd::grad({(out * out).sum()}, inputs);
  };
  const std::vector<Tensor> plain = gradients(sg::composite::scaled_dot_product_attention);
  const std::vector<Tensor> fused = gradients(sg::scaled_dot_product_attention);
  for (std::size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(close(fused[i], plain[i], 1e-10));
}

}  // namespace
