// The 16-bit copy that a weight keeps under autocast must never outlive a change of the weight.

#include "ops/devices.h"
#include "support/checks.h"

namespace {

using sg::Tensor;
using Layer = sg::nn::Handle<sg::nn::Linear>;

void expect_fresh(const Layer& layer, const Tensor& x, sg::DType dtype = sg::bfloat16) {
  const sg::NoGrad no_grad;
  const sg::Autocast precision(dtype);
  EXPECT_TRUE(
      support::identical(layer(x), sg::linear(x, layer->weight.clone(), layer->bias.clone())));
}

void train(const Layer& layer, const Tensor& x, sg::optim::Optimizer& optimizer) {
  optimizer.zero_grad();
  const sg::Autocast precision(sg::bfloat16);
  layer(x).sum().backward();
  expect_fresh(layer, x);
  optimizer.step();
}

TEST(RoundedWeights, FollowEveryWayToChangeAWeight) {
  for (const sg::Device device : op_tests::devices()) {
    const Layer layer = sg::nn::make<sg::nn::Linear>(16, 8);
    layer->to(device);
    const Tensor x = sg::randn({5, 16}, {.device = device});
    sg::optim::AdamW adam(layer.parameters(), {.lr = 0.1});
    sg::optim::SGD sgd(layer.parameters(), {.lr = 0.1});
    const std::vector<std::function<void()>> changes{
        [&] { train(layer, x, adam); },
        [&] { train(layer, x, adam); },
        [&] { train(layer, x, sgd); },
        [&] { layer->weight.detach()[2].mul_(3); },
        [&] { layer->bias.local().add_(1); },
        [&] { sg::nn::init::normal_(layer->weight); },
        [&] { layer->load_state_dict(sg::nn::make<sg::nn::Linear>(16, 8)->state_dict()); },
        [&] { expect_fresh(layer, x, sg::float16); }};
    for (std::size_t i = 0; i < changes.size(); ++i) {
      SCOPED_TRACE(i);
      expect_fresh(layer, x);
      changes[i]();
      expect_fresh(layer, x);
    }
  }
}

TEST(RoundedWeights, FollowWritesThroughAPointer) {
  const Layer layer = sg::nn::make<sg::nn::Linear>(16, 8);
  const Tensor x = sg::randn({5, 16});
  expect_fresh(layer, x);
  auto* values = layer->weight.data_ptr<float>();
  expect_fresh(layer, x);
  values[3] = 50;
  expect_fresh(layer, x);
}

TEST(RoundedWeights, ThatAGraphHasSavedSurviveAStep) {
  for (const sg::Device device : op_tests::devices()) {
    const Layer layer = sg::nn::make<sg::nn::Linear>(16, 8);
    layer->to(device);
    sg::optim::AdamW adam(layer.parameters(), {.lr = 1});
    const Tensor x = sg::randn({5, 16}, {.device = device, .requires_grad = true});
    const Tensor loss = [&] {
      const sg::Autocast precision(sg::bfloat16);
      return layer(x).sum();
    }();
    loss.backward({}, {.retain_graph = true});
    const Tensor before = x.grad().clone();
    adam.step();
    loss.backward();
    EXPECT_TRUE(support::close(x.grad(), 2 * before));
  }
}

TEST(RoundedWeights, AreMadeOnceWhileNothingChanges) {
  const Layer layer = sg::nn::make<sg::nn::Linear>(512, 512);
  const sg::NoGrad no_grad;
  const sg::Autocast precision(sg::bfloat16);
  const Tensor x = sg::randn({1, 512});
  layer(x);
  sg::reset_peak_memory_stats();
  const std::int64_t before = sg::memory_stats().peak_bytes;
  layer(x);
  EXPECT_LT(sg::memory_stats().peak_bytes - before, 512 * 512);
}

}  // namespace
