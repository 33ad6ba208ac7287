// `linear_cross_entropy` in chunks, against the plain formula on whole logits.

#include <algorithm>

#include "ops/devices.h"
#include "support/checks.h"

namespace {

using namespace support;
using sg::Reduction;
using sg::Tensor;

/// x, the weight, the bias and the weights of the classes.
std::vector<Tensor> head_inputs(sg::TensorOptions options) {
  const auto wave = [&](const sg::Shape& shape) {
    return sg::sin(sg::arange(shape.numel()) * 1.3 + shape.numel()).view(shape);
  };
  std::vector<Tensor> inputs{wave({3, 7, 4}), wave({9, 4}), wave({9}), wave({9}) + 1.5};
  for (Tensor& x : inputs) x = x.to(*options.dtype).to(options.device).requires_grad_();
  return inputs;
}

Tensor head_targets(sg::Device device) {
  const Tensor places = sg::arange(21).view({3, 7});
  return sg::where(sg::remainder(places, 5) == 2, -100, sg::remainder(places * 4, 9)).to(device);
}

Tensor plain_loss(const std::vector<Tensor>& in, const Tensor& targets,
                  const sg::CrossEntropyOptions& options) {
  return sg::composite::cross_entropy(sg::composite::linear(in[0], in[1], in[2]).transpose(1, 2),
                                      targets, options);
}

/// Each loss gets a gradient of its own, which is not 1.
void backward_unevenly(const Tensor& loss, double scale = 1) {
  const Tensor uneven = sg::cos(sg::arange(loss.numel()) + 0.5).view(loss.shape()) * scale;
  loss.backward(uneven.to(loss.dtype()).to(loss.device()), {.retain_graph = true});
}

TEST(HeadLoss, ChunksKeepEveryOption) {
  for (const sg::Device device : op_tests::devices()) {
    for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
      for (int way = 0; way < 4; ++way) {
        SCOPED_TRACE(way);
        const auto run = [&](bool in_chunks) {
          const std::vector<Tensor> in = head_inputs({sg::float64, device});
          for (std::size_t i = 1; way == 3 && i < in.size(); ++i) in[i].requires_grad_(false);
          sg::CrossEntropyOptions options{
              .reduction = reduction, .label_smoothing = way % 2 * 0.2, .chunk_size = 4};
          if (way > 0) options.weight = in[3];
          const Tensor targets = head_targets(device);
          const Tensor loss = in_chunks
                                  ? sg::linear_cross_entropy(in[0], in[1], targets, in[2], options)
                                  : plain_loss(in, targets, options);
          backward_unevenly(loss);
          loss.sum().backward();
          std::vector<Tensor> results{loss};
          for (const Tensor& x : in) {
            if (x.grad().defined()) results.push_back(x.grad());
          }
          return results;
        };
        const std::vector<Tensor> actual = run(true);
        const std::vector<Tensor> expected = run(false);
        ASSERT_EQ(actual.size(), expected.size());
        for (std::size_t i = 0; i < actual.size(); ++i)
          EXPECT_TRUE(close(actual[i], expected[i], 1e-12)) << i;
      }
    }
  }
}

TEST(HeadLoss, ChunksTakeAutocastAndALossScale) {
  for (const sg::Device device : op_tests::devices()) {
    for (const auto& [dtype, tolerance] : {std::pair(sg::bfloat16, 2e-2), {sg::float16, 3e-3}}) {
      const std::vector<Tensor> in = head_inputs({sg::float32, device});
      const std::vector<Tensor> wide = head_inputs({sg::float64, device});
      const Tensor targets = head_targets(device);
      const Tensor expected = plain_loss(wide, targets, {});
      backward_unevenly(expected, 20);
      const sg::Autocast autocast(dtype);
      const Tensor loss = sg::linear_cross_entropy(in[0], in[1], targets, in[2], {.chunk_size = 8});
      backward_unevenly(loss, 20);
      EXPECT_EQ(loss.dtype(), sg::float32);
      EXPECT_TRUE(close(loss, expected, tolerance));
      for (int i = 0; i < 3; ++i) EXPECT_TRUE(close(in[i].grad(), wide[i].grad(), tolerance)) << i;
    }
  }
}

TEST(HeadLoss, AChunkWithoutTargetsCountsForNothing) {
  for (const sg::Device device : op_tests::devices()) {
    const std::vector<Tensor> in = head_inputs({sg::float32, device});
    const Tensor ignored = sg::full_like(head_targets(device), -100);
    const Tensor loss = sg::linear_cross_entropy(in[0], in[1], ignored, in[2], {.chunk_size = 4});
    loss.backward();
    EXPECT_EQ(loss.item(), 0);
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(identical(in[i].grad(), sg::zeros_like(in[i])));
  }
}

/// The peak of forward and backward beyond the inputs, as a share of the whole logits.
double share_of_logits(std::int64_t tokens, std::int64_t classes, std::int64_t every,
                       const sg::CrossEntropyOptions& options) {
  const Tensor x = sg::ones({tokens, 2}).requires_grad_();
  const Tensor weight = sg::zeros({classes, 2}).requires_grad_();
  const Tensor targets = sg::where(sg::remainder(sg::arange(tokens), every) == 0, 1, -100);
  sg::reset_peak_memory_stats();
  const std::int64_t before = sg::memory_stats().live_bytes;
  const Tensor loss = sg::linear_cross_entropy(x, weight, targets, {}, options).sum();
  loss.backward();
  const std::int64_t terms = options.reduction == Reduction::mean ? 1 : tokens / every;
  EXPECT_NEAR(loss.item() / static_cast<double>(terms), std::log(classes), 1e-4);
  return static_cast<double>(sg::memory_stats().peak_bytes - before) /
         static_cast<double>(4 * tokens * classes);
}

TEST(HeadLoss, LargeLogitsNeverExistWhole) {
  EXPECT_LT(share_of_logits(1536, 33000, 1, {}), 0.35);
  EXPECT_LT(share_of_logits(256, 500, 1, {.reduction = Reduction::none, .chunk_size = 16}), 0.15);
}

TEST(HeadLoss, IgnoredTargetsGetNoLogits) { EXPECT_LT(share_of_logits(256, 500, 16, {}), 0.15); }

TEST(HeadLoss, ChunksOfASplitVocabularyGiveOneRanksResult) {
  const auto run = [](const sg::dist::ProcessGroup* world, const sg::CrossEntropyOptions& options) {
    sg::manual_seed(1);
    const auto head = sg::nn::make<sg::nn::Linear>(4, 9);
    head->to(sg::float64);
    if (world != nullptr)
      sg::dist::parallelize(*head, *world, {{"", sg::dist::TensorSplit::vocabulary}});
    const Tensor x = head_inputs({sg::float64})[0];
    const Tensor targets = head_targets(sg::cpu);
    const Tensor loss =
        world != nullptr ? sg::linear_cross_entropy(x, head->weight, targets, head->bias, options)
                         : plain_loss({x, head->weight, head->bias}, targets, options);
    backward_unevenly(loss);
    return std::vector{loss, x.grad(), head->weight.grad().full_tensor(),
                       head->bias.grad().full_tensor()};
  };
  sg::dist::spawn(
      [&](sg::dist::ProcessGroup& world) {
        const Tensor weights = head_inputs({sg::float64})[3].detach();
        for (const sg::CrossEntropyOptions& options :
             {sg::CrossEntropyOptions{.label_smoothing = 0.1, .chunk_size = 5},
              {.reduction = Reduction::none, .chunk_size = 5},
              {.label_smoothing = 0.1, .weight = weights, .chunk_size = 5}}) {
          const std::vector<Tensor> actual = run(&world, options);
          const std::vector<Tensor> expected = run(nullptr, options);
          for (std::size_t i = 0; i < actual.size(); ++i)
            EXPECT_TRUE(close(actual[i], expected[i], 1e-12)) << i;
        }
      },
      {.ranks = 2, .threads = 1, .timeout_seconds = 60});
}

}  // namespace
