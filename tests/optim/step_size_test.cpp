// What decides the size of a step: clipping, schedules and loss scaling.
#include "support/checks.h"

namespace {

namespace optim = sg::optim;
using sg::Tensor;
using support::close;
using support::fails_with;

Tensor with_grad(const Tensor& grad) {
  Tensor parameter = sg::ones_like(grad).requires_grad_();
  parameter.set_grad(grad);
  return parameter;
}

TEST(Clipping, ScalesAllGradientsByTheirJointNorm) {
  const std::vector<Tensor> parameters{with_grad(sg::tensor({3.0})), with_grad(sg::zeros({0})),
                                       with_grad(sg::tensor(-4.0, {.dtype = sg::float64})),
                                       sg::ones({2})};
  EXPECT_EQ(optim::clip_grad_norm_(parameters, 6).item(), 5);
  EXPECT_EQ(parameters[0].grad().item(), 3);
  EXPECT_EQ(optim::clip_grad_norm_(parameters, 1).item(), 5);
  EXPECT_NEAR(parameters[0].grad().item(), 0.6, 1e-6);
  EXPECT_NEAR(parameters[2].grad().item(), -0.8, 1e-6);
  EXPECT_EQ(optim::clip_grad_norm_({}, 1).item(), 0);
  EXPECT_TRUE(fails_with([&] { optim::clip_grad_norm_(parameters, -1); }, {"max_norm", "-1"}));
}

TEST(Clipping, DoesNotOverflowOrUnderflowInFloat16) {
  const Tensor parameter = with_grad(sg::full({10'000}, 60'000.0, {.dtype = sg::float16}));
  EXPECT_NEAR(optim::clip_grad_norm_({parameter}, 0.1).item(), 6e6, 60);
  EXPECT_TRUE(close(parameter.grad().to(sg::float32) * 1000, sg::ones({10'000}), 1e-3));
}

void expect_rates(const optim::Schedule& schedule, const std::vector<double>& expected) {
  optim::SGD optimizer({sg::ones({})}, {.lr = 10});
  optim::LRScheduler scheduler(optimizer, schedule);
  std::vector<double> rates;
  for (std::size_t update = 0; update < expected.size(); ++update, scheduler.step())
    rates.push_back(optimizer.param_group().settings.at("lr"));
  EXPECT_THAT(rates, testing::Pointwise(testing::DoubleNear(1e-12), expected));
}

TEST(Schedules, GiveWorkedRates) {
  expect_rates(optim::warmup_cosine(2, 5, 2), {5, 10, 8, 4, 2, 2});
  expect_rates(optim::warmup_cosine(0, 2), {5, 0, 0});
  expect_rates(optim::warmup_cosine(2, 2, 1), {5, 10, 1});
  expect_rates(optim::warmup_linear(1, 5, 2), {10, 8, 6, 4, 2, 2});
  expect_rates(optim::step_decay(2, 0.5), {10, 10, 5, 5, 2.5});
  EXPECT_TRUE(fails_with([] { optim::warmup_linear(-1, 5); }, {"negative"}));
  EXPECT_TRUE(fails_with([] { optim::step_decay(0); }, {"step_size"}));
}

TEST(Schedules, ResumeEachGroupFromItsOwnBaseRate) {
  optim::SGD optimizer({sg::ones({})}, {.lr = 8});
  optimizer.add_param_group({sg::ones({})}, {.lr = 80});
  optim::LRScheduler first(optimizer, optim::step_decay(1, 0.5));
  first.step();
  optim::LRScheduler resumed(optimizer, optim::step_decay(1, 0.5));  // sees the decayed rates
  resumed.load_state_dict(first.state_dict());
  EXPECT_EQ(resumed.lr(), 4);
  resumed.step();
  EXPECT_EQ(resumed.lr(0), 2);
  EXPECT_EQ(resumed.lr(1), 20);
  EXPECT_TRUE(fails_with([&] { resumed.load_state_dict({}); }, {"lacks 'last_epoch'"}));
}

class GradScaler : public testing::Test {
 protected:
  void train(optim::GradScaler& scaler, double gradient) {
    optimizer.zero_grad();
    scaler.scale(weight * gradient).backward();
    scaler.step(optimizer);
    scaler.update();
  }

  Tensor weight = sg::zeros({1, 1}, {.requires_grad = true});
  optim::SGD optimizer{{weight}, {.lr = 1}};
};

TEST_F(GradScaler, RescuesAGradientThatUnderflowsInFloat16) {
  const auto loss = [&] {
    const sg::Autocast autocast(sg::float16);
    return sg::linear(sg::ones({1, 1}), weight).sum() * 0x1p-30;
  };
  loss().backward();
  EXPECT_EQ(weight.grad().item(), 0);
  optim::GradScaler scaler;
  scaler.scale(loss()).backward();
  scaler.step(optimizer);
  EXPECT_EQ(weight.item(), -0x1p-30);
}

TEST_F(GradScaler, SkipsAndBacksOffOnOverflowAndGrowsAfterGoodSteps) {
  optim::GradScaler scaler({.init_scale = 1024, .growth_interval = 2});
  std::vector<double> scales;
  for (const double gradient : {1.0F, INFINITY, 1.0F, 1.0F, NAN, 1.0F}) {
    train(scaler, gradient);
    EXPECT_EQ(scaler.skipped(), gradient != 1);
    scales.push_back(scaler.get_scale());
  }
  EXPECT_THAT(scales, testing::ElementsAre(1024, 512, 512, 1024, 512, 512));
  EXPECT_EQ(weight.item(), -4);
}

TEST_F(GradScaler, DoesNotTakeALargeGradientForAnOverflow) {
  optim::GradScaler scaler({.init_scale = 2});
  train(scaler, 0x1p100);
  EXPECT_EQ(weight.item(), -0x1p100);
}

TEST_F(GradScaler, RecoversFromAnyNumberOfOverflows) {
  optim::GradScaler scaler;
  for (int step = 0; step < 200; ++step) train(scaler, NAN);
  train(scaler, 1);
  EXPECT_EQ(weight.item(), -1);
}

TEST_F(GradScaler, UnscalesOnceSoThatClippingSeesTrueGradients) {
  optim::GradScaler scaler;
  EXPECT_TRUE(fails_with([&] { scaler.update(); }, {"without a step"}));
  scaler.scale(weight * 3).backward();
  scaler.unscale_(optimizer);
  EXPECT_TRUE(fails_with([&] { scaler.unscale_(optimizer); }, {"already unscaled"}));
  EXPECT_EQ(optim::clip_grad_norm_({weight}, 2).item(), 3);
  scaler.step(optimizer);
  EXPECT_TRUE(fails_with([&] { scaler.step(optimizer); }, {"twice"}));
  EXPECT_NEAR(weight.item(), -2, 1e-5);
}

TEST_F(GradScaler, PassesEverythingThroughWhenDisabled) {
  optim::GradScaler scaler({.enabled = false});
  train(scaler, 3);
  EXPECT_EQ(weight.item(), -3);
  train(scaler, INFINITY);
  EXPECT_EQ(weight.item(), -INFINITY);
  EXPECT_EQ(scaler.get_scale(), 1);
}

TEST_F(GradScaler, ResumesItsScaleAndItsCountOfGoodSteps) {
  optim::GradScaler scaler({.init_scale = 8, .growth_interval = 2});
  train(scaler, 1);
  optim::GradScaler resumed({.growth_interval = 2});
  resumed.load_state_dict(scaler.state_dict());
  train(resumed, 1);
  EXPECT_EQ(resumed.get_scale(), 16);
}

TEST_F(GradScaler, RefusesBadOptionsAndFloat16Parameters) {
  EXPECT_TRUE(fails_with([] { optim::GradScaler({.backoff_factor = 2}).update(); }, {"backoff"}));
  optim::SGD half({with_grad(sg::ones({1}, {.dtype = sg::float16}))});
  EXPECT_TRUE(fails_with([&] { optim::GradScaler().step(half); }, {"float16", "float32"}));
}

}  // namespace
