#include "support/checks.h"

namespace {

namespace optim = sg::optim;
using sg::Tensor;
using support::close;
using support::fails_with;
using support::identical;

using Make = std::function<std::unique_ptr<optim::Optimizer>(const Tensor&)>;

template <class Optimizer, class Options>
Make maker(Options options) {
  return [=](const Tensor& w) { return std::make_unique<Optimizer>(std::vector{w}, options); };
}

/// By the names under which PyTorch's results are stored.
std::map<std::string, Make> makers() {
  const auto sgd = maker<optim::SGD, optim::SGDOptions>;
  const auto adam = maker<optim::Adam, optim::AdamOptions>;
  const auto adamw = maker<optim::AdamW, optim::AdamOptions>;
  const optim::AdamOptions tuned{.lr = 0.1, .betas = {0.8, 0.9}, .eps = 0.01, .weight_decay = 0.2};
  return {
      {"sgd", sgd({.lr = 0.1})},
      {"sgd_decay", sgd({.lr = 0.1, .weight_decay = 0.2})},
      {"sgd_momentum", sgd({.lr = 0.1, .momentum = 0.9})},
      {"sgd_dampening", sgd({.lr = 0.1, .momentum = 0.9, .dampening = 0.3})},
      {"sgd_nesterov", sgd({.lr = 0.1, .momentum = 0.9, .weight_decay = 0.2, .nesterov = true})},
      {"adam_default", adam({})},
      {"adam", adam(tuned)},
      {"adamw_default", adamw({.lr = 0.1})},
      {"adamw", adamw(tuned)}};
}

Tensor recorded(const std::string& name) {
  return sg::SafetensorsFile(support::fixture("modules.safetensors")).read("optim." + name);
}

Tensor ones(const sg::Shape& shape = {}, sg::DType dtype = sg::float32) {
  return sg::ones(shape, {.dtype = dtype, .requires_grad = true});
}

void take_steps(optim::Optimizer& optimizer, const Tensor& grads) {
  for (const Tensor& grad : grads.unbind()) {
    optimizer.parameters()[0].set_grad(grad);
    optimizer.step();
  }
}

TEST(Optimizers, MatchPyTorchInEveryPrecisionAndLayout) {
  for (const auto& [name, make] : makers()) {
    for (const Tensor& weight :
         {sg::empty({3, 7}), sg::empty({7, 3}).transpose(0, 1),
          sg::empty({3, 7}, {.dtype = sg::float64}), sg::empty({3, 7}, {.dtype = sg::float16})}) {
      take_steps(*make(weight.copy_(recorded("start")).requires_grad_()), recorded("grads"));
      EXPECT_TRUE(close(weight, recorded(name), weight.dtype() == sg::float16 ? 1e-3 : 1e-6))
          << name << ' ' << weight.dtype();
      EXPECT_TRUE(identical(weight.grad(), recorded("grads")[-1].to(weight.dtype()))) << name;
    }
  }
}

TEST(Optimizers, ResumeFromAFileBitForBit) {
  const support::TemporaryFolder folder;
  const Tensor grads = recorded("grads");
  for (const auto& [name, make] : makers()) {
    for (const sg::DType dtype : {sg::float32, sg::bfloat16}) {
      const Tensor weight = recorded("start").to(dtype).requires_grad_();
      const auto optimizer = make(weight);
      take_steps(*optimizer, grads.slice(0, 0, 3));
      optimizer->param_group().settings["lr"] = 0.03;
      sg::save_safetensors(folder / "state", optimizer->state_dict());
      const Tensor copy = weight.detach().clone().requires_grad_();
      const auto resumed = make(copy);
      resumed->load_state_dict(sg::load_safetensors(folder / "state"));
      take_steps(*optimizer, grads.slice(0, 3));
      take_steps(*resumed, grads.slice(0, 3));
      EXPECT_TRUE(identical(copy, weight)) << name << ' ' << dtype;
    }
  }
}

TEST(Optimizers, SmallUpdatesOf16BitParametersAreNotRoundedAway) {
  for (const sg::DType dtype : {sg::bfloat16, sg::float16}) {
    for (const Make& make : {maker<optim::Adam>(optim::AdamOptions{.lr = 1e-4}),
                             maker<optim::SGD>(optim::SGDOptions{.lr = 1e-4})}) {
      const Tensor weight = ones({}, dtype);
      take_steps(*make(weight), sg::ones({100}));
      EXPECT_TRUE(identical(weight, sg::tensor(0.99).to(dtype)));
    }
  }
}

TEST(Optimizers, HonourAWriteToA16BitParameterBetweenSteps) {
  const Tensor weight = ones({2}, sg::bfloat16);
  optim::SGD optimizer({weight}, {.lr = 0.25});
  take_steps(optimizer, sg::ones({1, 2}));
  weight.detach()[0].fill_(4);
  take_steps(optimizer, sg::ones({1, 2}));
  EXPECT_TRUE(close(weight, sg::tensor({3.75, 0.5})));
}

TEST(Optimizers, RefuseBadParametersAndSettings) {
  const Tensor weight = ones({2});
  EXPECT_TRUE(fails_with([] { optim::SGD(std::vector<Tensor>()).step(); }, {"no parameters"}));
  EXPECT_TRUE(fails_with([&] { optim::SGD({weight * 2}).step(); }, {"not a leaf"}));
  EXPECT_TRUE(fails_with([&] { optim::SGD({weight}).add_param_group({weight}, {}); }, {"twice"}));
  EXPECT_TRUE(fails_with([&] { optim::SGD({weight}, {.lr = -1}).step(); }, {"lr", "-1"}));
  EXPECT_TRUE(fails_with([&] { optim::SGD({weight}, {.nesterov = true}).step(); }, {"momentum"}));
  EXPECT_TRUE(fails_with([&] { optim::Adam({weight}, {.betas = {0.9, 1}}).step(); }, {"betas"}));
  EXPECT_TRUE(fails_with([&] { optim::Adam({weight}).param_group(1); }, {"no group 1"}));
}

TEST(Optimizers, RefuseAParameterThatWasConvertedAfterItGotState) {
  sg::nn::Linear layer(1, 1, false);
  optim::Adam optimizer(layer.parameters());
  take_steps(optimizer, sg::ones({1, 1, 1}));
  layer.to(sg::float64);
  EXPECT_TRUE(fails_with([&] { optimizer.step(); }, {"converted after"}));
}

TEST(Optimizers, RefuseAStateThatDoesNotFitAndStayAsTheyWere) {
  optim::Adam optimizer({ones({2})});
  take_steps(optimizer, sg::ones({1, 2}));
  const auto load_with = [&](const std::string& key, const Tensor& value) {
    sg::StateDict state = optimizer.state_dict();
    state["param_groups.0.lr"] = sg::tensor(5.0);
    state[key] = value;
    if (!value.defined()) state.erase(key);
    return [&optimizer, state] { optimizer.load_state_dict(state); };
  };
  EXPECT_TRUE(fails_with(load_with("state.0.exp_avg", {}), {"lacks 'state.0.exp_avg'"}));
  EXPECT_TRUE(fails_with(load_with("state.0.exp_avg", sg::ones({3})), {"[3] but should be [2]"}));
  EXPECT_TRUE(fails_with(load_with("state.1.step", sg::tensor(1)), {"no use for 'state.1.step'"}));
  EXPECT_TRUE(fails_with(load_with("state.0.step", sg::tensor(-1)), {"not a count"}));
  EXPECT_TRUE(fails_with(load_with("param_groups.0.eps", sg::tensor(NAN)), {"eps", "finite"}));
  EXPECT_EQ(optimizer.param_group().settings.at("lr"), 1e-3);
  EXPECT_EQ(optimizer.state_dict().at("state.0.step").item(), 1);
}

TEST(AdamW, EachGroupHasItsOwnSettings) {
  const Tensor weight = ones();
  const Tensor bias = ones();
  optim::AdamW optimizer({weight}, {.lr = 0.1, .weight_decay = 0.1});
  optimizer.add_param_group({bias}, {.lr = 0.5, .weight_decay = 0});
  (weight * 0 + bias * 3).backward();
  optimizer.step();
  EXPECT_NEAR(weight.item(), 0.99, 1e-6);
  EXPECT_NEAR(bias.item(), 0.5, 1e-6);
  optimizer.zero_grad();
  EXPECT_FALSE(weight.grad().defined() || bias.grad().defined());
}

TEST(AdamW, AParameterWithoutGradientGetsNoDecayNoStateAndNoStep) {
  const Tensor late = ones();
  optim::AdamW optimizer({ones(), late}, {.lr = 0.1, .weight_decay = 0.1});
  take_steps(optimizer, sg::ones({3}));
  EXPECT_EQ(late.item(), 1);
  EXPECT_FALSE(optimizer.state_dict().contains("state.1.step"));
  late.backward();
  optimizer.step();
  EXPECT_NEAR(late.item(), 0.99 - 0.1, 1e-6);  // a first step is always as long as the rate
}

TEST(Adam, UpdatesEveryElementOfParametersOfAnySize) {
  const std::vector<Tensor> weights{ones({100'003}), ones({0}), ones({1}), ones({4096})};
  const auto signs = [](const Tensor& weight) {
    return sg::sign(sg::sin(sg::arange(weight.numel())));
  };
  for (const Tensor& weight : weights) weight.set_grad(signs(weight) * 3);
  optim::Adam(weights, {.lr = 0.5}).step();
  for (const Tensor& weight : weights) EXPECT_TRUE(close(weight, 1 - signs(weight) / 2));
}

}  // namespace
