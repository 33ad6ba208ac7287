#include <latch>

#include "distributed/models.h"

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

}  // namespace
