#include <atomic>
#include <latch>
#include <thread>

#include "distributed/models.h"
#include "support/process.h"

namespace {

using namespace support;
using sg::dist::DataParallel;

const std::vector<sg::Device> devices{{.index = 1}, {.index = 2}, {.index = 3}};
const auto factory = [] { return make_stack(3, 32); };

TEST(DataParallel, MatchesOneDeviceAndLoadsTheFirstMost) {
  const sg::Tensor x = sg::sin(sg::arange(7 * 32).view({7, 32})).requires_grad_();
  const auto plain = factory();
  const sg::Tensor expected = plain(x);
  expected.sum().backward();
  const sg::Tensor input_gradient = x.grad();
  x.set_grad({});

  const DataParallel model(factory, devices);
  for (const sg::Device device : devices) sg::reset_peak_memory_stats(device);
  const sg::Tensor y = model(x);
  EXPECT_EQ(y.device(), devices[0]);
  EXPECT_TRUE(close(y, expected));
  y.sum().backward();
  EXPECT_TRUE(close(x.grad(), input_gradient));
  expect_same_state(after_a_step(*model), after_a_step(*plain));
  EXPECT_TRUE(close(model(x), plain(x))) << "the replicas follow an update";

  sg::optim::Adam(model.parameters()).step();
  constexpr std::int64_t weights = 4 * (3 * (32 * 32 + 32) + 32);
  EXPECT_GT(sg::memory_stats(devices[0]).peak_bytes, 4 * weights);
  EXPECT_GT(sg::memory_stats(devices[2]).peak_bytes, weights);
  EXPECT_LT(sg::memory_stats(devices[2]).peak_bytes, 3 * weights);
}

struct Meeting : sg::nn::Module {
  std::pair<sg::Tensor, sg::Tensor> forward(const sg::Tensor& x, const sg::Tensor& shared,
                                            std::latch* everyone) const {
    if (everyone != nullptr) everyone->arrive_and_wait();
    return {drop(x + shared.sum()), x.mean()};
  }
  sg::nn::Handle<sg::nn::Dropout> drop = add<sg::nn::Dropout>("drop", 0.5);
};

TEST(DataParallel, RunsReplicasAtOnceAndJoinsEveryOutput) {
  const DataParallel model([] { return std::make_unique<Meeting>(); }, devices);
  model->eval();
  std::latch everyone(3);
  const auto [rows, mean] = model(sg::arange(4.0), sg::ones({3}), &everyone);
  EXPECT_TRUE(close(rows, sg::arange(4.0) + 3));
  EXPECT_FLOAT_EQ(mean.item(), 1.5);

  model->train();
  const sg::Tensor dropped = model(sg::ones({3, 64}), sg::zeros({}), nullptr).first;
  EXPECT_FALSE(identical(dropped[0], dropped[1]));
  EXPECT_FALSE(identical(dropped, model(sg::ones({3, 64}), sg::zeros({}), nullptr).first));
}

TEST(DataParallel, RunsItsReplicasAndTheirHooksThroughAPlainHandle) {
  std::atomic<int> from_factory = 0;
  const DataParallel wrapper(
      [&] {
        auto made = factory();
        made->register_forward_pre_hook([&](const std::vector<sg::Tensor>&) { ++from_factory; });
        return made;
      },
      devices);
  const sg::nn::Handle<Stack>& model = wrapper;
  const auto plain = factory();
  std::vector<std::int64_t> rows;
  const sg::HookHandle counting = (*model->blocks)[1]->register_forward_pre_hook(
      [&](const std::vector<sg::Tensor>& inputs) { rows.push_back(inputs[0].size(0)); });
  for (const auto& each : {model, plain}) {
    (*each->blocks)[0]->layer->register_forward_hook(
        [](std::vector<sg::Tensor>& outputs) { outputs[0] = outputs[0] * 3; });
  }
  const sg::Tensor x = sg::sin(sg::arange(7 * 32).view({7, 32}));
  EXPECT_TRUE(close(model(x), plain(x)));
  EXPECT_THAT(rows, testing::UnorderedElementsAre(3, 2, 2));
  EXPECT_EQ(from_factory, 3);
  counting.remove();
  model(x);
  EXPECT_EQ(rows.size(), 3);

  (*model->blocks)[2]->layer = sg::nn::make<sg::nn::Linear>(32, 32);
  EXPECT_TRUE(fails_with([&] { model(x); }, {"blocks.2.layer", "replaced"}));
}

TEST(DataParallel, PassesErrorsOnAndRecovers) {
  const DataParallel model(factory, devices);
  EXPECT_TRUE(fails_with([&] { model(sg::ones({6, 5})); }, {"[2, 5]"}));
  EXPECT_TRUE(fails_with([&] { model(sg::ones({})); }, {"dimension of samples"}));
  const sg::Tensor x = input_of(0, 32);
  sg::checkpoint(model, x).sum().backward();
  const auto plain = factory();
  plain(x).sum().backward();
  expect_same_state(after_a_step(*model), after_a_step(*plain));
  EXPECT_TRUE(fails_with([] { DataParallel(factory, {}); }, {"at least one device"}));
}

/// Scales its input, and calls `in_backward` on the way back.
struct Probed : sg::nn::Module {
  explicit Probed(std::function<void(const sg::Tensor& scale)> action)
      : in_backward(std::move(action)) {
    sg::nn::init::constant_(scale, 2);
  }
  sg::Tensor forward(const sg::Tensor& x) const {
    const sg::Tensor scaled = x * scale;
    sg::autograd::Op op("probe", {scaled});
    return op.finish(scaled, [this](sg::autograd::Backward& back) {
      in_backward(scale);
      back.add_grad(0, back.grad());
    });
  }

  std::function<void(const sg::Tensor&)> in_backward;
  sg::Tensor& scale = add_parameter("scale", sg::Shape{1});
};

TEST(DataParallel, RunsTheReplicasBackwardsAtOnce) {
  std::atomic<int> arrived = 0;
  const auto meet = [&](const sg::Tensor& scale) {
    ++arrived;
    EXPECT_TRUE(testing::Test::HasFailure() || eventually([&] { return arrived >= 3; }));
    const sg::EnableGrad recording;
    (scale * 100).sum().backward();  // each of these ends in the first replica's weight
  };
  const DataParallel model([&] { return std::make_unique<Probed>(meet); }, devices);
  const sg::Tensor x = sg::arange(6.0).requires_grad_();
  model(x).sum().backward();
  EXPECT_EQ(model->scale.grad().item(), 15 + 3 * 100);
  EXPECT_TRUE(close(x.grad(), sg::full({6}, 2.0)));
}

TEST(DataParallel, PassesOnAnErrorInBackwardAndRecovers) {
  std::atomic<bool> broken = true;
  const auto fail = [&](const sg::Tensor& scale) {
    if (scale.device() == devices[2] && broken.exchange(false)) throw sg::Error("on the third");
  };
  const DataParallel model([&] { return std::make_unique<Probed>(fail); }, devices);
  EXPECT_TRUE(fails_with([&] { model(sg::arange(6.0)).sum().backward(); }, {"on the third"}));
  model->zero_grad();
  model(sg::arange(6.0)).sum().backward();
  EXPECT_EQ(model->scale.grad().item(), 15);
}

TEST(DataParallel, KeepsBackwardOnOneThreadWhenAHookTiesTheReplicasTogether) {
  const auto caller = std::this_thread::get_id();
  const auto where = [&](const sg::Tensor& /*scale*/) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
  };
  const DataParallel model([&] { return std::make_unique<Probed>(where); }, devices);
  sg::Tensor total = sg::zeros({});
  model->register_forward_hook(
      [&](std::vector<sg::Tensor>& outputs) { total = total + outputs[0].sum().to(sg::cpu); });
  model(sg::arange(6.0));
  total.backward();
  EXPECT_EQ(model->scale.grad().item(), 15);
}

}  // namespace
