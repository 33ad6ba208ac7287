// The vendors' convolutions against the plain one, at sizes and settings that the table lacks.

#include <random>

#include "ops/devices.h"
#include "ops/threads.h"
#include "support/checks.h"

namespace {

using support::close;

struct Convolution {
  sg::Shape x;
  sg::Shape weight;
  sg::Conv2dOptions options;
};

Convolution draw_convolution(std::mt19937& random) {
  const auto pick = [&](std::initializer_list<std::int64_t> values) {
    return values.begin()[random() % values.size()];
  };
  const auto pair = [&](std::initializer_list<std::int64_t> values) {
    return sg::Dims{pick(values), pick(values)};
  };
  const sg::Conv2dOptions options{pair({1, 1, 2, 3}), pair({0, 0, 1, 2, 4}), pair({1, 1, 1, 2, 3}),
                                  pick({1, 1, 1, 2, 16})};
  const auto channels = [&] {
    return options.groups == 16 ? pick({1, 1, 2}) : pick({1, 3, 8, 16, 19});
  };
  const sg::Shape weight{channels() * options.groups, channels(), pick({1, 2, 3, 5}),
                         pick({1, 3, 4})};
  const auto size = [&](std::int64_t dim) {
    const std::int64_t reach = (weight[dim] - 1) * options.dilation[dim] + 1;
    return std::max<std::int64_t>(reach - 2 * options.padding[dim], 1) + pick({0, 1, 4, 9});
  };
  return {{pick({1, 2, 5}), weight[1] * options.groups, size(-2), size(-1)}, weight, options};
}

/// Multiples of 1/8, which every floating type holds.
sg::Tensor eighths(const sg::Shape& shape) { return sg::randint(-8, 9, shape) / 8; }

/// The output and the three gradients, on the CPU.
std::vector<sg::Tensor> passes(const auto& convolve, const Convolution& problem, sg::DType dtype,
                               sg::Device device) {
  sg::manual_seed(1);
  const auto leaf = [&](const sg::Shape& shape) {
    return eighths(shape).to(dtype).to(device).requires_grad_();
  };
  const sg::Tensor x = leaf(problem.x);
  const sg::Tensor weight = leaf(problem.weight);
  const sg::Tensor bias = leaf({problem.weight[0]});
  const sg::Tensor out = convolve(x, weight, bias, problem.options);
  out.backward(eighths(out.shape()).to(out.dtype()).to(device));
  return {out.detach().to(sg::cpu), x.grad().to(sg::cpu), weight.grad().to(sg::cpu),
          bias.grad().to(sg::cpu)};
}

TEST(Conv2d, MatchesThePlainOneOnRandomProblems) {
  const op_tests::Threads threads(2);
  std::mt19937 random(5);  // NOLINT(*-msc32-c, *-msc51-cpp, *-random-generator-seed)
  const sg::Device device = op_tests::devices().back();
  const bool simulated =
      device.type == sg::DeviceType::cuda && sg::cuda::get_device_name().starts_with("Simulated");
  for (int round = 0; round < (simulated ? 4 : 60); ++round) {
    const Convolution problem = draw_convolution(random);
    const auto& [stride, padding, dilation, groups] = problem.options;
    SCOPED_TRACE(testing::Message()
                 << problem.x << " with " << problem.weight << ", stride " << stride << ", padding "
                 << padding << ", dilation " << dilation);
    const auto expected = passes(sg::composite::conv2d, problem, sg::float64, sg::cpu);
    for (const sg::DType dtype : {sg::float32, round % 4 == 0 ? sg::float16 : sg::bfloat16}) {
      const auto actual = passes(sg::conv2d, problem, dtype, device);
      for (std::size_t i = 0; i < actual.size(); ++i) {
        EXPECT_TRUE(
            close(actual[i].to(sg::float64), expected[i], dtype == sg::float32 ? 1e-4 : 2e-2))
            << "result " << i << " in " << dtype;
      }
    }
  }
}

TEST(Conv2d, RepeatsBitForBitOnSeveralThreads) {
  const op_tests::Threads threads(3);
  const sg::Tensor x = sg::randn({12, 16, 9, 9});
  const sg::Tensor weight = sg::randn({16, 16, 3, 3});
  const auto gradients = [&] {
    const std::vector<sg::Tensor> leaves{x.detach().requires_grad_(),
                                         weight.detach().requires_grad_()};
    sg::sin(sg::conv2d(leaves[0], leaves[1])).sum().backward();
    return sg::cat({leaves[0].grad().flatten(), leaves[1].grad().flatten()});
  };
  const sg::Tensor first = gradients();
  for (int round = 0; round < 5; ++round) EXPECT_TRUE(support::identical(gradients(), first));
}

TEST(Conv2d, IsLoweredByAutocastAndGivesWideGradients) {
  const Convolution problem{{2, 3, 6, 6}, {4, 3, 3, 3}, {.padding = 1}};
  const auto expected = passes(sg::composite::conv2d, problem, sg::float32, sg::cpu);
  for (const sg::Device device : op_tests::devices()) {
    for (const auto& convolve : {&sg::conv2d, &sg::composite::conv2d}) {
      const sg::Autocast precision(sg::bfloat16);
      const auto actual = passes(convolve, problem, sg::float32, device);
      for (std::size_t i = 0; i < actual.size(); ++i) {
        EXPECT_EQ(actual[i].dtype(), i == 0 ? sg::bfloat16 : sg::float32);
        EXPECT_TRUE(close(actual[i].to(sg::float32), expected[i], 2e-2));
      }
    }
  }
}

TEST(Pooling, IsTheSameOnAGpuForImagesOfSeveralBlocks) {
  if (!sg::cuda::is_available()) GTEST_SKIP() << "there is no CUDA device";
  const sg::Tensor x = eighths({2, 3, 23, 18});
  const auto pooled = [&](sg::Device device) {
    const sg::Tensor leaf = x.to(device).detach().requires_grad_();
    const sg::Tensor largest =
        sg::max_pool2d(leaf, 3, {.stride = {2, 1}, .padding = 1, .dilation = {1, 2}});
    const sg::Tensor means = sg::avg_pool2d(largest, 3, {.stride = 2, .ceil_mode = true});
    sg::sin(means).sum().backward();
    return sg::cat({means.detach().flatten(), leaf.grad().flatten()}).to(sg::cpu);
  };
  EXPECT_TRUE(close(pooled(sg::cuda::device()), pooled(sg::cpu)));
}

TEST(MaxPool2d, MatchesTheMaximumOfReshapedTilesOnSeveralThreads) {
  const op_tests::Threads threads(2);
  const sg::Tensor x = sg::randn({8, 7, 28, 30}).requires_grad_();
  const sg::Tensor pooled = sg::max_pool2d(x, {2, 3});
  const sg::Tensor expected = sg::amax(x.view({8, 7, 14, 2, 10, 3}), {3, 5});
  EXPECT_TRUE(support::identical(pooled, expected));
  sg::sin(pooled).sum().backward();
  const sg::Tensor grad = x.grad().clone();
  x.set_grad({});
  sg::sin(expected).sum().backward();
  EXPECT_TRUE(close(grad, x.grad()));
}

TEST(BatchNorm, KeepsItsPrecisionWhenTheMeanIsLarge) {
  const sg::Tensor x = eighths({16, 3, 4});
  EXPECT_TRUE(close(sg::batch_norm(x + 4096, {}, {}, {}, {}, true),
                    sg::batch_norm(x, {}, {}, {}, {}, true), 1e-3));
}

}  // namespace
