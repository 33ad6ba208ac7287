#include <thread>

#include "support/checks.h"

namespace {

using sg::Tensor;
using support::close;
using support::fails_with;
using support::identical;

Tensor leaf(const sg::detail::Literal& values) { return sg::tensor(values).requires_grad_(); }

TEST(NoGrad, RecordsAndKeepsNothingUntilItEnds) {
  const Tensor x = leaf(1.0);
  {
    const sg::NoGrad no_grad;
    const std::int64_t start = sg::memory_stats().live_bytes;
    const Tensor y = sg::exp(sg::exp(x));
    EXPECT_FALSE(y.requires_grad());
    EXPECT_EQ(sg::memory_stats().live_bytes - start, 4);
    const sg::EnableGrad recording;
    EXPECT_TRUE((x * 2).requires_grad());
  }
  EXPECT_TRUE((x * 2).requires_grad());
}

TEST(Modes, HoldForOneThreadOnly) {
  const sg::NoGrad no_grad;
  const sg::Autocast autocast(sg::bfloat16);
  const sg::DetectAnomaly detect;
  std::thread([] {
    const Tensor x = leaf({{INFINITY}});
    const Tensor y = sg::matmul(x, x * 0);
    EXPECT_TRUE(y.requires_grad());
    EXPECT_EQ(y.dtype(), sg::float32);
  }).join();
}

TEST(DetectAnomaly, NamesTheFirstOpInForward) {
  const Tensor x = sg::tensor({0.0, 1.0});
  EXPECT_NO_THROW(sg::log(x - 1));
  const sg::DetectAnomaly detect;
  EXPECT_TRUE(fails_with([&] { sg::exp(sg::log(x - 1)); }, {"log: produced NaN in forward"}));
  EXPECT_TRUE(fails_with([&] { (1 / x).sum(); }, {"div: produced Inf in forward"}));
}

TEST(DetectAnomaly, NamesTheFirstOpInBackward) {
  const sg::DetectAnomaly detect;
  EXPECT_TRUE(fails_with([] { sg::sqrt(leaf(0.0)).backward(); }, {"sqrt: produced Inf in back"}));
  EXPECT_TRUE(fails_with([] { (sg::sqrt(leaf(0.0) * 2) * 0).backward(); },
                         {"sqrt: produced NaN in backward"}));
}

TEST(DetectAnomaly, AcceptsTheInfinitiesOfAMask) {
  const sg::DetectAnomaly detect;
  const Tensor x = leaf({0.0, 0.0, 5.0});
  sg::softmax(sg::masked_fill(x, x > 1, -INFINITY) * 2, 0)[0].backward();
  EXPECT_TRUE(close(x.grad(), sg::tensor({0.5, -0.5, 0.0})));
}

TEST(Autocast, LowersProductsAndWidensWhatNeedsTheRange) {
  const Tensor x = sg::ones({1, 2, 4});
  const Tensor weight = sg::ones({4, 4});
  for (const sg::DType half : {sg::bfloat16, sg::float16}) {
    const sg::Autocast autocast(half);
    const Tensor h = sg::linear(x, weight, weight[0]);
    for (const Tensor& low :
         {h, sg::matmul(h, weight), sg::gelu(h), h * 2, sg::scaled_dot_product_attention(x, h, x)})
      EXPECT_EQ(low.dtype(), half);
    for (const Tensor& wide :
         {sg::softmax(h, -1), sg::log_softmax(h, -1), sg::layer_norm(h, {4}, weight[0]), h.sum(),
          sg::rms_norm(h, {4}), sg::exp(h), sg::log(h), sg::pow(h, 2), sg::mse_loss(h, h), h + x,
          sg::cross_entropy(h[0], sg::arange(2))})
      EXPECT_EQ(wide.dtype(), sg::float32);
    EXPECT_EQ(sg::matmul(x.to(sg::float64), weight.to(sg::float64)).dtype(), sg::float64);
    const sg::Autocast off(sg::float32);
    EXPECT_EQ(sg::matmul(x, weight).dtype(), sg::float32);
  }
  EXPECT_TRUE(fails_with([] { const sg::Autocast autocast(sg::int32); }, {"Autocast", "int32"}));
  EXPECT_EQ(sg::matmul(x, weight).dtype(), sg::float32);
}

TEST(Autocast, RoundsOperandsSumsInFloat32AndGivesFloat32Gradients) {
  const Tensor weight = sg::full({1, 1024}, 1.001, {.requires_grad = true});
  const sg::Autocast autocast(sg::bfloat16);
  const Tensor y = sg::linear(sg::ones({1, 1024}), weight);
  EXPECT_EQ(y.item(), 1024);  // a sum in bfloat16 would stop at 256
  y.backward();
  EXPECT_TRUE(identical(weight.grad(), sg::ones({1, 1024})));
}

TEST(Autocast, KeepsNoStaleCastOfAWeight) {
  const Tensor weight = leaf({{1.0, 1.0}});
  const Tensor x = sg::tensor({{1.0, 2.0}});
  const sg::Autocast autocast(sg::bfloat16);
  {
    const sg::NoGrad no_grad;
    EXPECT_EQ(sg::linear(x, weight).item(), 3);
  }
  sg::linear(x, weight).backward();
  EXPECT_TRUE(identical(weight.grad(), x));
  sg::optim::SGD({weight}, {.lr = 0.25}).step();
  EXPECT_EQ(sg::linear(x, weight).item(), 1.75);
}

TEST(Autocast, SmallUpdatesOfMasterWeightsAddUp) {
  const Tensor weight = leaf({{1.0}});
  sg::optim::Adam optimizer({weight}, {.lr = 1e-4});
  const sg::Autocast autocast(sg::bfloat16);
  for (int step = 0; step < 100; ++step) {
    optimizer.zero_grad();
    sg::linear(sg::ones({1, 1}), weight).backward();
    optimizer.step();
  }
  EXPECT_NEAR(weight.item(), 0.99, 1e-5);
}

}  // namespace
