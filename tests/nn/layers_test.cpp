#include "support/checks.h"

namespace {

namespace nn = sg::nn;
using sg::Tensor;
using support::close;
using support::fails_with;

/// One run of a PyTorch module: its state, inputs, output and gradients.
class Recorded {
 public:
  explicit Recorded(const std::string& name)
      : tensors_(under(name + '.', sg::load_safetensors(support::fixture("modules.safetensors")))) {
    for (const auto& [key, grad] : under("grad.", tensors_)) {
      if (tensors_.contains(key)) tensors_.at(key).requires_grad_();
    }
  }

  const Tensor& operator[](const std::string& name) const { return tensors_.at(name); }
  sg::StateDict state() const { return under("state.", tensors_); }

  template <class T, class... Arguments>
  void expect_match(const nn::Handle<T>& module, const Arguments&... arguments) const {
    module->load_state_dict(state());
    const Tensor output = module(arguments...);
    EXPECT_TRUE(close(output, tensors_.at("output")));
    output.backward(tensors_.at("output_grad"));
    sg::StateDict leaves = tensors_;
    for (const auto& [name, parameter] : module->named_parameters()) leaves[name] = parameter;
    const sg::StateDict grads = under("grad.", tensors_);
    EXPECT_GE(grads.size(), module.parameters().size());
    for (const auto& [name, grad] : grads) EXPECT_TRUE(close(leaves.at(name).grad(), grad)) << name;
  }

 private:
  static sg::StateDict under(const std::string& prefix, const sg::StateDict& tensors) {
    sg::StateDict found;
    for (const auto& [name, tensor] : tensors) {
      if (name.starts_with(prefix)) found[name.substr(prefix.size())] = tensor;
    }
    return found;
  }

  sg::StateDict tensors_;
};

auto attention(double dropout = 0, bool bias = true) {
  return nn::make<nn::MultiheadAttention>(8, 2, dropout, bias);
}

auto encoder(nn::TransformerEncoderLayerOptions options) {
  options.dim_feedforward = 12;
  return nn::make<nn::TransformerEncoderLayer>(8, 2, options);
}

TEST(Layers, AStackMatchesPyTorch) {
  const Recorded run("stack");
  run.expect_match(
      nn::make<nn::Sequential>(nn::make<nn::Embedding>(7, 8), nn::make<nn::LayerNorm>(8, 0.01),
                               nn::make<nn::Linear>(8, 4), nn::make<nn::GELU>("tanh"),
                               nn::make<nn::RMSNorm>(4), nn::make<nn::Flatten>(),
                               nn::make<nn::Linear>(12, 3, false)),
      run["x"]);
}

TEST(Layers, NormsStartAsThePlainNormalisation) {
  const Tensor x = sg::tensor({{1.0, 7.0}});
  for (const bool affine : {true, false}) {
    const nn::LayerNorm layer_norm(sg::Dims{1, 2}, 0, affine);
    EXPECT_TRUE(close(layer_norm.forward(x), sg::tensor({{-1.0, 1.0}})));
    EXPECT_TRUE(close(nn::RMSNorm(2, 0, affine).forward(x), sg::tensor({{0.2, 1.4}})));
    EXPECT_EQ(layer_norm.parameters().size(), affine ? 2U : 0U);
  }
}

TEST(Layers, RefuseImpossibleSettings) {
  EXPECT_TRUE(fails_with([] { nn::make<nn::Linear>(-1, 2); }, {"-1"}));
  EXPECT_TRUE(fails_with([] { nn::make<nn::Dropout>(1.5); }, {"Dropout", "1.5"}));
  EXPECT_TRUE(fails_with([] { nn::make<nn::MultiheadAttention>(8, 3); }, {"3 heads", "8"}));
  EXPECT_TRUE(fails_with([] { attention(1.5); }, {"MultiheadAttention", "1.5"}));
}

TEST(StatelessModules, ActivationsGiveWorkedValues) {
  const Tensor x = sg::tensor({{-1.0, 1.0}});
  const auto gives = [&](const auto& module, double first, double second) {
    return close(module.forward(x), sg::tensor({{first, second}}));
  };
  EXPECT_TRUE(gives(nn::Identity(), -1, 1));
  EXPECT_TRUE(gives(nn::ReLU(), 0, 1));
  EXPECT_TRUE(gives(nn::Sigmoid(), 0.268941, 0.731059));
  EXPECT_TRUE(gives(nn::SiLU(), -0.268941, 0.731059));
  EXPECT_TRUE(gives(nn::Tanh(), -0.761594, 0.761594));
  EXPECT_TRUE(gives(nn::GELU(), -0.158655, 0.841345));
  EXPECT_TRUE(gives(nn::Softmax(0), 1, 1));
  EXPECT_TRUE(gives(nn::LogSoftmax(1), -2.126928, -0.126928));
}

TEST(StatelessModules, LossesPassOnTheirOptions) {
  const Tensor x = sg::tensor({{-1.0, 1.0}, {0.0, 0.0}});
  EXPECT_NEAR(nn::CrossEntropyLoss({.ignore_index = 1}).forward(x, sg::arange(2)).item(), 2.126928,
              1e-5);
  EXPECT_EQ(nn::MSELoss(sg::Reduction::sum).forward(x, x + 2).item(), 16);
  EXPECT_TRUE(close(nn::BCEWithLogitsLoss(sg::Reduction::none).forward(x[0], sg::ones({2})),
                    sg::tensor({1.313262, 0.313262})));
}

TEST(MultiheadAttention, SelfAttentionMatchesPyTorch) {
  const Recorded run("self_attention");
  run.expect_match(attention(), run["x"], run["x"], run["x"]);
}

TEST(MultiheadAttention, CrossAttentionMatchesPyTorch) {
  const Recorded run("cross_attention");
  run.expect_match(attention(), run["x"], run["key"], run["value"]);
}

TEST(MultiheadAttention, CausalAndPaddingMasksMatchPyTorch) {
  for (const bool by_flag : {false, true}) {
    const Recorded run("causal_attention");
    run.expect_match(attention(), run["x"], run["x"], run["x"],
                     nn::AttentionMasks{by_flag ? Tensor() : run["attn_mask"],
                                        run["key_padding_mask"], by_flag});
  }
}

TEST(MultiheadAttention, AnAdditiveMaskPerHeadMatchesPyTorch) {
  const Recorded run("additive_attention");
  run.expect_match(attention(0, false), run["x"], run["key"], run["value"],
                   nn::AttentionMasks{run["attn_mask"]});
}

TEST(MultiheadAttention, BooleanMasksWorkInEveryPrecision) {
  const Recorded run("causal_attention");
  for (const sg::DType dtype : {sg::float64, sg::float16, sg::bfloat16}) {
    const auto layer = attention();
    layer->to(dtype);
    layer->load_state_dict(run.state());
    const Tensor x = run["x"].to(dtype);
    const Tensor y = layer(x, x, x, nn::AttentionMasks{run["attn_mask"], run["key_padding_mask"]});
    EXPECT_EQ(y.dtype(), dtype);
    EXPECT_TRUE(close(y, run["output"], dtype == sg::float64 ? 1e-5 : 0.05)) << dtype;
  }
}

TEST(MultiheadAttention, RefusesInputsAndMasksThatDoNotFit) {
  const Tensor x = sg::ones({2, 3, 8});
  const auto masked = [&](const nn::AttentionMasks& masks) {
    return [=] { attention()(x, x, x, masks); };
  };
  EXPECT_TRUE(fails_with([&] { attention()(x, x, x[0]); }, {"[2, 3, 8] and [3, 8]"}));
  EXPECT_TRUE(fails_with(masked({sg::ones({2, 3, 3})}), {"attn_mask", "[4, 3, 3]", "[2, 3, 3]"}));
  EXPECT_TRUE(fails_with(masked({{}, sg::ones({3})}), {"key_padding_mask", "[2, 3]"}));
  // A tokenizer's mask of ones and zeros must not be added to the scores.
  const Tensor integers = sg::ones({2, 3}, {.dtype = sg::int64});
  EXPECT_TRUE(fails_with(masked({sg::ones({3, 3}), integers}), {"MultiheadAttention", "int64"}));
}

TEST(TransformerEncoderLayer, PostNormMatchesPyTorch) {
  const Recorded run("post_norm");
  run.expect_match(encoder({.dropout = 0}), run["x"],
                   nn::AttentionMasks{{}, run["key_padding_mask"]});
}

TEST(TransformerEncoderLayer, PreNormMatchesPyTorch) {
  const Recorded run("pre_norm");
  const auto gelu = [](const Tensor& x) { return sg::gelu(x); };
  run.expect_match(encoder({.dropout = 0, .activation = gelu, .norm_first = true}), run["x"],
                   nn::AttentionMasks{{}, run["key_padding_mask"]});
}

TEST(TransformerEncoderLayer, DropsOutOnlyWhileTraining) {
  const Recorded run("post_norm");
  const nn::AttentionMasks masks{{}, run["key_padding_mask"]};
  const auto layer = encoder({.dropout = 1});
  layer->load_state_dict(run.state());
  EXPECT_TRUE(close(layer(run["x"], masks), layer->norm2(layer->norm1(run["x"]))));
  EXPECT_TRUE(close(layer->self_attn(run["x"], run["x"], run["x"])[0][0],
                    layer->self_attn->out_proj->bias));
  layer->eval();
  run.expect_match(layer, run["x"], masks);
}

/// The mean and deviation of many values, and for a uniform distribution its bounds.
void expect_spread(const Tensor& values, double mean, double deviation, bool uniform) {
  EXPECT_NEAR(values.mean().item(), mean, 0.03 * deviation);
  EXPECT_NEAR(sg::sqrt(sg::var(values)).item(), deviation, 0.03 * deviation);
  const double furthest = sg::max(sg::abs(values - mean)).item() / deviation;
  EXPECT_TRUE(uniform ? furthest > 1.72 && furthest < 1.7321 : furthest > 3) << furthest;
}

TEST(Init, GivesTheSpreadOfEachFormula) {
  sg::manual_seed(0);
  const Tensor weight = sg::empty({150, 50, 2}).transpose(0, 1);  // fan-in 300, fan-out 100
  nn::init::uniform_(weight, 1, 7);
  expect_spread(weight, 4, std::sqrt(3), true);
  nn::init::normal_(weight, -2, 0.5);
  expect_spread(weight, -2, 0.5, false);
  nn::init::xavier_uniform_(weight, 3);
  expect_spread(weight, 0, 3 * std::sqrt(2.0 / 400), true);
  nn::init::xavier_normal_(weight);
  expect_spread(weight, 0, std::sqrt(2.0 / 400), false);
  nn::init::kaiming_uniform_(weight, 2);
  expect_spread(weight, 0, std::sqrt(2.0 / 5 / 300), true);
  nn::init::kaiming_normal_(weight);
  expect_spread(weight, 0, std::sqrt(2.0 / 300), false);
}

TEST(Init, LayersStartAsPyTorchsDo) {
  sg::manual_seed(0);
  expect_spread(nn::Linear(400, 50).weight, 0, 0.05 / std::sqrt(3), true);
  expect_spread(nn::Linear(4, 20000).bias, 0, 0.5 / std::sqrt(3), true);
  expect_spread(nn::Embedding(400, 50).weight, 0, 1, false);
  const nn::MultiheadAttention layer(100, 4);
  expect_spread(layer.in_proj_weight, 0, std::sqrt(2.0 / 400), true);
  EXPECT_FALSE(sg::any(sg::cat({layer.in_proj_bias, layer.out_proj->bias})).item<bool>());
}

TEST(Init, RefusesWhatMakesNoSense) {
  const Tensor vector = sg::empty({3});
  EXPECT_TRUE(fails_with([&] { nn::init::xavier_uniform_(vector); }, {"two dimensions", "[3]"}));
  EXPECT_TRUE(fails_with([&] { nn::init::uniform_(vector, 2, 1); }, {"2 and 1"}));
  EXPECT_TRUE(fails_with([&] { nn::init::normal_(vector, 0, -1); }, {"negative"}));
  EXPECT_TRUE(fails_with([&] { nn::init::normal_(sg::arange(3)); }, {"int64"}));
  EXPECT_TRUE(fails_with([&] { nn::init::copy_(vector, sg::ones({1})); }, {"[3] and [1]"}));
}

}  // namespace
