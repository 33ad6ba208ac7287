#include "support/checks.h"

namespace {

using support::close;
using support::fails_with;

std::vector<std::string> names_and_shapes(const sg::nn::Module& module) {
  std::vector<std::string> entries;
  for (const auto& [name, tensor] : module.state_dict())
    entries.push_back(name + ' ' + sg::to_string(tensor.shape()));
  return entries;
}

TEST(Conv2dLayer, HasPyTorchsParametersAndBounds) {
  const auto layer =
      sg::nn::make<sg::nn::Conv2d>(8, 64, sg::Dims{2, 8}, sg::Conv2dOptions{.groups = 2});
  EXPECT_THAT(names_and_shapes(*layer), testing::ElementsAre("bias [64]", "weight [64, 4, 2, 8]"));
  for (const sg::Tensor& parameter : layer.parameters())
    EXPECT_THAT(sg::max(sg::abs(parameter)).item(),
                testing::AllOf(testing::Gt(0.1), testing::Le(0.125)));
  EXPECT_THAT(names_and_shapes(sg::nn::Conv2d(1, 2, 3, {.padding = 1}, false)),
              testing::ElementsAre("weight [2, 1, 3, 3]"));
  EXPECT_TRUE(
      fails_with([] { sg::nn::Conv2d(3, 4, 1, {.groups = 2}); }, {"Conv2d: 2 groups", "3 input"}));
  EXPECT_TRUE(fails_with([] { sg::nn::Conv2d(3, 4, 0); }, {"Conv2d: the kernel size", "[0]"}));
}

TEST(ImageLayers, TakeStrideAndPaddingInPyTorchsOrder) {
  const sg::Tensor x = sg::randn({2, 3, 9, 9});
  const auto convolution = sg::nn::make<sg::nn::Conv2d>(3, 4, 3, 2, 1);
  EXPECT_TRUE(close(convolution(x), sg::conv2d(x, convolution->weight, convolution->bias,
                                               {.stride = 2, .padding = 1})));
  EXPECT_TRUE(close(sg::nn::make<sg::nn::MaxPool2d>(3, 2, 1)(x),
                    sg::max_pool2d(x, 3, {.stride = 2, .padding = 1})));
  EXPECT_TRUE(close(sg::nn::make<sg::nn::AvgPool2d>(3, 2, 1)(x),
                    sg::avg_pool2d(x, 3, {.stride = 2, .padding = 1})));
  EXPECT_TRUE(
      close(sg::nn::make<sg::nn::AdaptiveAvgPool2d>(3)(x), sg::nn::make<sg::nn::AvgPool2d>(3)(x)));
}

TEST(GroupNormLayer, StartsAsALayerNormOfEachGroup) {
  const auto layer = sg::nn::make<sg::nn::GroupNorm>(2, 4);
  EXPECT_THAT(names_and_shapes(*layer), testing::ElementsAre("bias [4]", "weight [4]"));
  const sg::Tensor x = sg::randn({3, 4, 5});
  EXPECT_TRUE(close(layer(x), sg::layer_norm(x.view({3, 2, 10}), {10}).view(x.shape())));
  EXPECT_TRUE(fails_with([] { sg::nn::GroupNorm(3, 4); }, {"3 groups do not divide 4 channels"}));
}

/// One channel, whose mean is 3 and whose unbiased variance is 8.
sg::Tensor two_samples() { return sg::tensor({{1.0}, {5.0}}); }

TEST(BatchNormLayer, TracksInTrainingAndUsesWhatItTrackedInEvaluation) {
  const auto layer = sg::nn::make<sg::nn::BatchNorm1d>(1);
  EXPECT_THAT(names_and_shapes(*layer),
              testing::ElementsAre("bias [1]", "num_batches_tracked []", "running_mean [1]",
                                   "running_var [1]", "weight [1]"));
  EXPECT_TRUE(close(layer(two_samples()), sg::tensor({{-1.0}, {1.0}})));
  layer->eval();
  EXPECT_TRUE(close(layer(two_samples()), (two_samples() - 0.3) / std::sqrt(1.7)));
  EXPECT_NEAR(layer->running_mean.item(), 0.3, 1e-6);
  EXPECT_NEAR(layer->running_var.item(), 1.7, 1e-6);
  EXPECT_TRUE(support::identical(layer->num_batches_tracked, sg::tensor(1)));
  EXPECT_TRUE(fails_with([&] { layer(sg::ones({2, 3})); },
                         {"BatchNorm: needs [batch, 1, ...], got [2, 3]"}));
}

TEST(BatchNormLayer, AveragesAllBatchesWithoutAMomentum) {
  const auto layer = sg::nn::make<sg::nn::BatchNorm>(1, 1e-5, std::nullopt);
  for (const int factor : {1, 2, 3}) layer(two_samples() * factor);
  EXPECT_NEAR(layer->running_mean.item(), 6, 1e-5);
  EXPECT_NEAR(layer->running_var.item(), 8 * 14.0 / 3, 1e-4);
}

TEST(BatchNormLayer, UsesTheBatchInEvaluationIfItTracksNothing) {
  const auto layer = sg::nn::make<sg::nn::BatchNorm>(1, 1e-5, 0.1, false, false);
  layer->eval();
  EXPECT_THAT(layer->state_dict(), testing::IsEmpty());
  EXPECT_TRUE(close(layer(two_samples()), sg::tensor({{-1.0}, {1.0}})));
}

TEST(BatchNormLayer, TracksABatchOnceInsideCheckpoint) {
  const auto plain = sg::nn::make<sg::nn::BatchNorm2d>(3);
  const auto recomputed = sg::nn::make<sg::nn::BatchNorm2d>(3);
  const sg::Tensor x = sg::randn({2, 3, 2, 2}) + 1;
  sg::exp(plain(x)).sum().backward();
  sg::exp(sg::checkpoint(recomputed, x)).sum().backward();
  for (const auto& [name, tensor] : plain->state_dict())
    EXPECT_TRUE(support::identical(recomputed->state_dict().at(name), tensor)) << name;
  EXPECT_TRUE(support::identical(recomputed->weight.grad(), plain->weight.grad()));
}

}  // namespace
