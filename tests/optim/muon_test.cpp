#include "distributed/models.h"
#include "support/tuning.h"

namespace {

using namespace support;
using sg::Tensor;
using sg::optim::Muon;
using sg::optim::MuonOptions;

/// The weights after the recorded gradients. Halfway, a new optimizer takes over the state.
sg::StateDict replay(const MuonOptions& options) {
  sg::StateDict weights = recorded_tuning("muon.start.");
  const sg::StateDict grads = recorded_tuning("muon.grads.");
  sg::StateDict state;
  for (const std::int64_t first : {0, 2}) {
    Muon optimizer({weights["wide"], weights["tall"]}, options);
    optimizer.add_adamw_group({weights["gain"]}, {.lr = 0.02});
    optimizer.add_param_group({weights["square"], weights["row"]}, options);
    if (first > 0) optimizer.load_state_dict(state);
    for (const std::int64_t step : {first, first + 1}) {
      for (const auto& [name, weight] : weights) weight.set_grad(grads.at(name)[step]);
      optimizer.step();
    }
    state = optimizer.state_dict();
  }
  return weights;
}

TEST(Muon, FollowsPyTorch) {
  const MuonOptions other{.lr = 0.05,
                          .weight_decay = 0.3,
                          .momentum = 0.8,
                          .nesterov = false,
                          .ns_coefficients = {2, -1.5, 0.5},
                          .ns_steps = 7,
                          .adjust_lr = "match_rms_adamw"};
  for (auto [name, options] :
       {std::pair("muon.default", MuonOptions{.lr = 0.1}), {"muon.other", other}}) {
    SCOPED_TRACE(name);
    const sg::Autocast has_no_say(sg::bfloat16);
    expect_same_state(replay(options), recorded_tuning(name + std::string(".fp32.")), 2e-6);
    options.bf16 = true;
    expect_same_state(replay(options), recorded_tuning(name + std::string(".bf16.")), 2e-2);
  }
}

TEST(Muon, AZeroGradientOnlyDecaysAndAMissingOneDoesNothing) {
  for (const double eps : {1e-7, 0.0}) {
    const Tensor zero = sg::ones({3, 2}).requires_grad_();
    const Tensor unused = sg::ones({3, 2}).requires_grad_();
    const Tensor frozen = sg::ones({3, 2});
    Muon optimizer({zero, unused, frozen}, {.lr = 0.5, .eps = eps});
    zero.set_grad(sg::zeros({3, 2}));
    optimizer.step();
    EXPECT_TRUE(close(zero, sg::full({3, 2}, 0.95)));
    EXPECT_TRUE(identical(sg::cat({unused, frozen}), sg::ones({6, 2})));
    EXPECT_TRUE(optimizer.state_dict().contains("state.0.momentum_buffer"));
    EXPECT_FALSE(optimizer.state_dict().contains("state.1.momentum_buffer"));
  }
}

TEST(Muon, ParametersOfAnyPrecisionAndStridesGetTheSameStep) {
  const Tensor grad = sg::sin(sg::pow(sg::arange(12), 2)).view({4, 3}).to(sg::bfloat16);
  const std::vector<Tensor> weights{sg::zeros({4, 3}), sg::zeros({3, 4}).transpose(0, 1),
                                    sg::zeros({4, 3}, {.dtype = sg::float64}),
                                    sg::zeros({4, 3}, {.dtype = sg::bfloat16})};
  for (const Tensor& weight : weights) weight.set_grad(grad);
  Muon(weights, {.lr = 1}).step();
  for (const Tensor& weight : weights)
    EXPECT_TRUE(
        close(weight.to(sg::float32), weights[0], weight.dtype() == sg::bfloat16 ? 4e-3 : 1e-5));
  EXPECT_GT(sg::norm(weights[0]).item(), 1);
}

TEST(Muon, RefusesWhatIsNotAMatrixAndBadOptions) {
  const Tensor matrix = sg::ones({2, 2});
  EXPECT_TRUE(fails_with([] { Muon({sg::ones({3})}); }, {"not a matrix", "add_adamw_group"}));
  EXPECT_TRUE(fails_with([] { Muon({sg::ones({2, 2, 2})}); }, {"not a matrix"}));
  EXPECT_TRUE(fails_with([&] { Muon({matrix}, {.adjust_lr = "rms"}); }, {"adjust_lr", "'rms'"}));
  EXPECT_TRUE(fails_with([&] { Muon({matrix}, {.momentum = 1}); }, {"momentum"}));
  EXPECT_TRUE(fails_with([&] { Muon({matrix}, {.ns_steps = -1}); }, {"ns_steps"}));
  EXPECT_TRUE(fails_with([&] { Muon({matrix}).add_adamw_group({matrix}, {}); }, {"twice"}));
}

}  // namespace
