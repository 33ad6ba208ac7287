#include "shardgrad/core/random.h"
#include "support/checks.h"

namespace {

namespace nn = sg::nn;
using sg::Tensor;
using support::close;
using support::fails_with;
using support::identical;
using testing::ElementsAre;

struct Net : nn::Module {
  nn::Handle<nn::Embedding> embed = add<nn::Embedding>("embed", 5, 4);
  nn::Handle<nn::ModuleList<nn::Linear>> blocks =
      add<nn::ModuleList<nn::Linear>>("blocks", 2, 4, 4);
  nn::Handle<nn::Linear> head = add<nn::Linear>("head", 4, 5, false);
  Tensor& gain = add_parameter("gain", sg::Shape{1});
  Tensor& offset = add_buffer("offset", sg::zeros({5}));
  Tensor& calls = add_buffer("calls", sg::tensor(0));

  explicit Net(bool tied = false) {
    if (tied) head->weight = embed->weight;
    nn::init::ones_(gain);
  }
  Tensor forward(const Tensor& tokens) const {
    calls += 1;
    Tensor x = embed(tokens);
    for (const auto& block : *blocks) x = block(x);
    return head(x) * gain + offset;
  }
};

/// Lets a test declare parts from outside.
struct Open : nn::Module {
  using Module::add_buffer;
  using Module::add_module;
  using Module::add_parameter;
};

std::vector<std::string> names(const auto& named) {
  std::vector<std::string> found;
  found.reserve(named.size());
  for (const auto& [name, part] : named) found.push_back(name);
  return found;
}

Tensor tokens() { return sg::tensor({1, 4, 1}); }

TEST(Module, NamesItsPartsByPathInOrderOfDeclaration) {
  const Net net;
  EXPECT_THAT(names(net.named_parameters()),
              ElementsAre("gain", "embed.weight", "blocks.0.weight", "blocks.0.bias",
                          "blocks.1.weight", "blocks.1.bias", "head.weight"));
  EXPECT_THAT(names(net.named_parameters(false)), ElementsAre("gain"));
  EXPECT_THAT(names(net.named_buffers()), ElementsAre("offset", "calls"));
  EXPECT_THAT(names(net.named_children()), ElementsAre("embed", "blocks", "head"));
  EXPECT_EQ(net.state_dict().size(), 9U);
}

TEST(Module, ApplyVisitsChildrenFirst) {
  std::vector<std::string> paths;
  Net().apply([&](const nn::Module& module) { paths.push_back(module.path()); });
  EXPECT_THAT(paths, ElementsAre("embed", "blocks.0", "blocks.1", "blocks", "head", ""));
}

TEST(Module, RefusesBadNamesAndCycles) {
  const auto outer = nn::make<Open>();
  const auto inner = outer->add_module("inner", nn::make<Open>());
  EXPECT_TRUE(fails_with([&] { outer->add_buffer("inner", {}); }, {"'inner' is used twice"}));
  EXPECT_TRUE(fails_with([&] { outer->add_parameter("a.b", sg::Shape{1}); }, {"'a.b'"}));
  EXPECT_TRUE(fails_with([&] { inner->add_module("loop", outer); }, {"contain itself"}));
}

TEST(Module, ParametersTakeNoMemoryUntilTheyAreUsed) {
  const std::int64_t start = sg::memory_stats().live_bytes;
  const auto layer = nn::make<nn::Linear>(100, 10);
  nn::init::constant_(layer->weight, 2);
  nn::init::ones_(layer->bias);
  layer->to(sg::float64);
  const sg::optim::Adam optimizer(layer.parameters());
  EXPECT_THAT(to_string(*layer), testing::HasSubstr("1010 parameters"));
  EXPECT_EQ(sg::memory_stats().live_bytes, start);
  EXPECT_TRUE(close(layer(sg::ones({100}, {.dtype = sg::float64})), sg::full({10}, 201.0)));
  EXPECT_EQ(sg::memory_stats().live_bytes - start, 1010 * 8);
}

TEST(Module, InitialValuesDependOnTheSeedAndNotOnTheOrderOfUse) {
  sg::manual_seed(1);
  const sg::StateDict expected = Net().state_dict();
  sg::manual_seed(1);
  const Net net;
  sg::manual_seed(2);
  for (const auto& [name, tensor] : net.named_parameters())
    EXPECT_TRUE(identical(tensor, expected.at(name))) << name;
  EXPECT_FALSE(identical(expected.at("blocks.0.weight"), expected.at("blocks.1.weight")));
  EXPECT_FALSE(identical(Net().head->weight, net.head->weight));
}

TEST(Module, ATiedWeightIsOneParameterWithTheSumOfBothGradients) {
  Net tied(true);
  Net apart;
  apart.load_state_dict(tied.state_dict());
  tied.forward(tokens()).sum().backward();
  apart.forward(tokens()).sum().backward();
  EXPECT_EQ(tied.parameters().size(), 6U);
  EXPECT_TRUE(
      close(tied.head->weight.grad(), apart.head->weight.grad() + apart.embed->weight.grad()));
  tied.to(sg::float64);
  EXPECT_TRUE(tied.head->weight.is_same(tied.embed->weight));
}

TEST(Module, FrozenParametersGetNoGradientButPassItOn) {
  const Net net;
  net.blocks->requires_grad_(false);
  net.forward(tokens()).sum().backward();
  for (const auto& [name, tensor] : net.named_parameters())
    EXPECT_EQ(tensor.grad().defined(), !name.starts_with("blocks")) << name;
  net.zero_grad();
  EXPECT_FALSE(net.gain.grad().defined());
  net.requires_grad_();
  net.forward(tokens()).sum().backward();
  EXPECT_TRUE((*net.blocks)[0]->weight.grad().defined());
}

TEST(Module, ToConvertsFloatingStateAndGradientsInPlace) {
  Net net;
  const Tensor expected = net.forward(tokens());
  expected.sum().backward();
  const Tensor held = net.head->weight;
  const Tensor grad = held.grad();
  net.to(sg::float64);
  EXPECT_TRUE(identical(held.grad(), grad.to(sg::float64)));
  EXPECT_EQ(net.offset.dtype(), sg::float64);
  EXPECT_TRUE(identical(net.calls, sg::tensor(1)));
  const sg::Device other = sg::Device::parse("cpu:1");
  net.to(other);
  const Tensor y = net.forward(tokens().to(other));
  y.sum().backward();
  EXPECT_TRUE(close(y, expected));
  EXPECT_TRUE(close(held.grad(), grad * 2));
  EXPECT_EQ(held.grad().device(), other);
  EXPECT_TRUE(fails_with([&] { net.to(sg::int64); }, {"int64"}));
}

TEST(Module, EvalReachesEveryChildAndTurnsDropoutOff) {
  const auto dropout = nn::make<nn::Dropout>(1.0);
  const auto model = nn::make<nn::Sequential>(nn::make<nn::Sequential>(dropout));
  model->eval();
  EXPECT_FALSE(dropout->training());
  EXPECT_EQ(model(sg::ones({4})).sum().item(), 4);
  model->train();
  EXPECT_EQ(model(sg::ones({4})).sum().item(), 0);
}

TEST(Module, InABatchItsPathKeysItsRandomNumbers) {
  const nn::ModuleList<nn::Dropout> layers(2);
  auto& generator = sg::detail::Generator::current();
  const sg::detail::Scoped restore(generator, generator);
  const Tensor x = sg::ones({1, 64});
  generator.enter_batch(sg::detail::BatchPosition{});
  const Tensor first = layers[0](x);
  const Tensor second = layers[1](x);
  generator.enter_batch(sg::detail::BatchPosition{});
  EXPECT_TRUE(identical(layers[1](x), second));
  EXPECT_FALSE(identical(first, second));
}

TEST(Module, PrintsItsTreeAndCountsItsParameters) {
  const Net net(true);
  net.gain.requires_grad_(false);
  EXPECT_EQ(to_string(net), R"(Net(
  (embed): Embedding(5, 4)
  (blocks): ModuleList(
    (0): Linear(in_features=4, out_features=4, bias=true)
    (1): Linear(in_features=4, out_features=4, bias=true)
  )
  (head): Linear(in_features=4, out_features=5, bias=false)
)
61 parameters, 60 trainable)");
}

TEST(ModuleHooks, SeeNestedInputsReplaceOutputsAndCanBeRemoved) {
  struct Pair : nn::Module {
    static auto forward(const std::vector<Tensor>& terms, const std::optional<Tensor>& factor,
                        const nn::AttentionMasks& masks, int offset) {
      return std::pair(terms[0] + terms[1], *factor * masks.attn_mask + offset);
    }
  };
  const auto pair = nn::make<Pair>();
  const auto call = [&] {
    return pair(std::vector{sg::tensor(1), sg::tensor(2)}, std::optional(sg::tensor(3)),
                nn::AttentionMasks{.attn_mask = sg::tensor(4)}, 100);
  };
  std::vector<double> seen;
  const sg::HookHandle before = pair->register_forward_pre_hook([&](const auto& inputs) {
    for (const Tensor& input : inputs) seen.push_back(input.item());
  });
  const sg::HookHandle after =
      pair->register_forward_hook([](auto& outputs) { outputs[1] = outputs[1] + outputs[0]; });
  EXPECT_EQ(call().second.item(), 115);
  before.remove();
  after.remove();
  EXPECT_EQ(call().second.item(), 112);
  EXPECT_THAT(seen, ElementsAre(1, 2, 3, 4));
  pair->register_forward_hook([](auto& outputs) { outputs.pop_back(); });
  EXPECT_TRUE(fails_with(call, {"1 outputs of 2"}));
}

TEST(ModuleHooks, RunAroundTheChildrenOfASequential) {
  const auto model = nn::make<nn::Sequential>(nn::make<nn::ReLU>(), nn::make<nn::Tanh>());
  std::string order;
  model->apply([&](nn::Module& part) {
    part.register_forward_pre_hook([&](const auto&) { order += '(' + part.path(); });
    part.register_forward_hook([&](auto&) { order += ')'; });
  });
  model(sg::ones({1}));
  EXPECT_EQ(order, "((0)(1))");
}

TEST(LoadStateDict, CopiesParametersAndBuffersKeepingTheirDtypes) {
  const Net source;
  source.offset.fill_(3);
  const Tensor expected = source.forward(tokens());
  Net net;
  net.to(sg::float64);
  net.load_state_dict(source.state_dict());
  nn::init::zeros_(source.head->weight);
  EXPECT_EQ(net.calls.item(), 1);
  EXPECT_TRUE(close(net.forward(tokens()), expected));
  EXPECT_TRUE(net.gain.requires_grad() && net.gain.dtype() == sg::float64);
}

TEST(LoadStateDict, StrictListsEveryFaultAndChangesNothing) {
  sg::StateDict state = Net().state_dict();
  state["gain"] = sg::full({1}, 7.0);
  state["extra"] = sg::ones({1});
  state["head.weight"] = sg::ones({4, 5});
  state.erase("offset");
  state.erase("blocks.1.bias");
  Net net;
  EXPECT_TRUE(fails_with([&] { net.load_state_dict(state); },
                         {"missing: blocks.1.bias, offset", "unexpected: extra",
                          "head.weight is [4, 5] but should be [5, 4]"}));
  EXPECT_TRUE(fails_with([&] { net.load_state_dict(state, false); }, {"misshapen: head.weight"}));
  EXPECT_EQ(net.gain.item(), 1);

  state.erase("head.weight");
  const nn::IncompatibleKeys keys = net.load_state_dict(state, false);
  EXPECT_THAT(keys.missing_keys, ElementsAre("blocks.1.bias", "head.weight", "offset"));
  EXPECT_THAT(keys.unexpected_keys, ElementsAre("extra"));
  EXPECT_EQ(net.gain.item(), 7);
}

TEST(LoadStateDict, OneNameIsEnoughForATiedWeight) {
  sg::StateDict state = Net(true).state_dict();
  state.erase("head.weight");
  Net net(true);
  net.load_state_dict(state);
  EXPECT_TRUE(identical(net.head->weight, state.at("embed.weight")));
}

TEST(Containers, NumberTheirChildrenAndCheckIndices) {
  nn::ModuleList<nn::Linear> list(2, 1, 1);
  list.append(nn::make<nn::Linear>(1, 7));
  EXPECT_EQ(list.size(), 3);
  EXPECT_EQ(list[-1]->path(), "2");
  EXPECT_EQ(list[2]->bias.numel(), 7);
  EXPECT_TRUE(fails_with([&] { list[3]; }, {"index 3", "3 modules"}));
  nn::Sequential steps;
  EXPECT_EQ(steps.forward(sg::tensor(-1.0)).item(), -1);
  steps.append(nn::make<nn::ReLU>());
  steps.append(nn::make<nn::Sigmoid>());
  EXPECT_EQ(steps.forward(sg::tensor(-1.0)).item(), 0.5);
  EXPECT_TRUE(fails_with([&] { steps[-3]; }, {"index -3", "2 modules"}));
}

}  // namespace
