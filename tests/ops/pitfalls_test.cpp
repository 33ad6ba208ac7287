// Inputs on which other libraries have given NaN, lost precision or read out of bounds.

#include <cmath>

#include "ops/devices.h"
#include "support/checks.h"

namespace {

using sg::Tensor;
using support::fails_with;
using support::identical;

void in_every_floating_type(const std::function<void(sg::TensorOptions)>& body) {
  for (const sg::Device device : op_tests::devices()) {
    for (const sg::DType dtype : {sg::float16, sg::bfloat16, sg::float32, sg::float64}) {
      SCOPED_TRACE(testing::Message() << dtype << " on " << device);
      body({.dtype = dtype, .device = device, .requires_grad = true});
    }
  }
}

TEST(Pitfall, scaled_dot_product_attention_gives_zero_to_a_query_that_sees_no_key) {
  in_every_floating_type([](sg::TensorOptions options) {
    const Tensor seen = sg::tensor({{true, false, true}, {false, false, false}}).to(options.device);
    const auto added = [&] { return sg::where(seen, 0.0, -INFINITY).to(*options.dtype); };
    for (const Tensor& mask : {seen, added(), added().requires_grad_()}) {
      const Tensor query = sg::randn({2, 4}, options);
      const Tensor key = sg::randn({3, 4}, options);
      const Tensor value = sg::randn({3, 4}, options);
      const Tensor out = sg::scaled_dot_product_attention(query, key, value, {.attn_mask = mask});
      EXPECT_TRUE(identical(out[1], sg::zeros_like(out[1])));
      EXPECT_GT(sg::norm(out[0]).item(), 0);
      out[1].sum().backward();
      for (const Tensor& input : {query, key, value})
        EXPECT_TRUE(identical(input.grad(), sg::zeros_like(input)));
    }
  });
}

TEST(Pitfall, cross_entropy_is_zero_when_every_target_is_ignored) {
  in_every_floating_type([](sg::TensorOptions options) {
    const Tensor logits = sg::randn({3, 5}, options);
    const Tensor ignored = sg::full({3}, -100, {.device = options.device});
    const Tensor loss = sg::cross_entropy(logits, ignored, {.label_smoothing = 0.1});
    EXPECT_EQ(loss.item(), 0);
    loss.backward();
    EXPECT_TRUE(identical(logits.grad(), sg::zeros_like(logits)));
  });
}

TEST(Pitfall, layer_norm_survives_a_large_mean) {
  for (const sg::Device device : op_tests::devices()) {
    const Tensor x = sg::tensor({40000.0, 40001.0, 40002.0, 40003.0}, {.device = device});
    const Tensor expected = sg::tensor({-1.5, -0.5, 0.5, 1.5}) / std::sqrt(1.25);
    EXPECT_TRUE(support::close(sg::layer_norm(x, {4}), expected, 1e-4));
  }
}

TEST(Pitfall, embedding_and_cross_entropy_name_an_index_out_of_range) {
  for (const sg::Device device : op_tests::devices()) {
    for (const std::int64_t bad : {50LL, -1LL, 1LL << 40}) {
      // Enough rows that another thread meets the last one.
      const Tensor indices = sg::full({2000}, 49, {.device = device});
      indices[-1].fill_(bad);
      const std::string value = ' ' + std::to_string(bad) + ' ';
      // A GPU reports it when a value is read.
      EXPECT_TRUE(fails_with(
          [&] { sg::embedding(indices, sg::zeros({50, 600}, {.device = device})).to(sg::cpu); },
          {"embedding", value, "size 50"}));
      EXPECT_TRUE(fails_with(
          [&] { sg::cross_entropy(sg::zeros({2000, 50}, {.device = device}), indices).item(); },
          {"cross_entropy", value, "50 classes"}));
    }
  }
}

TEST(Pitfall, InPlaceOpsReadAnOverlappingSourceBeforeWriting) {
  const Tensor x = sg::arange(3000);
  x.slice(0, 1).add_(x.slice(0, 0, -1));
  EXPECT_TRUE(identical(x.slice(0, 1), sg::arange(1, 5999, 2)));
  const Tensor square = sg::tensor({{1, 2}, {3, 4}});
  EXPECT_TRUE(identical(square.copy_(square.transpose(0, 1)), sg::tensor({{1, 3}, {2, 4}})));
}

TEST(Pitfall, LargeIntegersStayExact) {
  constexpr std::int64_t large = (1LL << 60) + 1;
  const Tensor x = sg::tensor({large, large - 1});
  EXPECT_EQ((x + 2)[0].item<std::int64_t>(), large + 2);
  EXPECT_EQ(x.sum().item<std::int64_t>(), 2 * large - 1);
  EXPECT_EQ(sg::argmin(x).item(), 1);
  EXPECT_TRUE(identical(x == large, sg::tensor({true, false})));
  EXPECT_TRUE(identical(sg::masked_fill(x, x != large, 0.0), sg::tensor({large, 0})));
}

}  // namespace
