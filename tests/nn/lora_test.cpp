#include "distributed/models.h"
#include "support/tuning.h"

namespace {

using namespace support;
namespace nn = sg::nn;
using sg::Tensor;
using testing::ElementsAre;

/// The twin of the model in make_tuning.py.
struct Reader : nn::Module {
  Tensor forward(Tensor x, const Tensor& memory) const {
    x = x + attention(x, x, x);
    x = x + attention(x, memory, memory * 2);
    return head(down(up(x, sg::Activation::gelu_tanh)));
  }

  nn::Handle<nn::MultiheadAttention> attention = add<nn::MultiheadAttention>("attention", 8, 2);
  nn::Handle<nn::Linear> up = add<nn::Linear>("up", 8, 12);
  nn::Handle<nn::Linear> down = add<nn::Linear>("down", 12, 8, false);
  nn::Handle<nn::Linear> head = add<nn::Linear>("head", 8, 3);
};

struct Tied : nn::Module {
  Tied() { head->weight = table->weight; }
  Tensor forward(const Tensor& ids) const { return head(table(ids)); }

  nn::Handle<nn::Embedding> table = add<nn::Embedding>("table", 5, 4);
  nn::Handle<nn::Linear> head = add<nn::Linear>("head", 4, 5, false);
};

std::vector<std::string> adapted_paths(const nn::Module& model) {
  std::vector<std::string> paths;
  for (const nn::Adapter& adapter : nn::adapters_of(model)) paths.push_back(adapter.path);
  return paths;
}

TEST(Lora, OutputsGradientsAndMergedWeightsArePefts) {
  const sg::StateDict peft = recorded_tuning("lora.");
  const auto model = nn::make<Reader>();
  model->load_state_dict(recorded_tuning("lora.base."));
  nn::add_lora(*model, {.rank = 3, .alpha = 5, .targets = {"in_proj", "out_proj", "up", "down"}});
  EXPECT_THAT(model->load_state_dict(recorded_tuning("lora.adapter."), false).unexpected_keys,
              ElementsAre());

  const Tensor output = model(peft.at("x"), peft.at("memory"));
  EXPECT_TRUE(close(output, peft.at("output")));
  sg::sin(output).sum().backward();
  sg::StateDict grads;
  for (const auto& [name, parameter] : model->named_parameters()) {
    if (parameter.grad().defined()) grads[name] = parameter.grad();
  }
  expect_same_state(grads, recorded_tuning("lora.grad."));

  const nn::Adapter packed = nn::adapters_of(*model)[0];
  EXPECT_TRUE(close(packed.merged_weight(), peft.at("merged.attention.in_proj_weight"), 1e-6));
  EXPECT_TRUE(identical(packed.weight, peft.at("base.attention.in_proj_weight")));
  nn::merge_lora(*model);
  expect_same_state(model->state_dict(), recorded_tuning("lora.merged."), 1e-6);
  EXPECT_TRUE(close(model(peft.at("x"), peft.at("memory")), peft.at("output")));

  nn::add_lora(*model, {.targets = {"up"}});
  EXPECT_THAT(adapted_paths(*model), ElementsAre("up"));
  EXPECT_TRUE(close(model(peft.at("x"), peft.at("memory")), peft.at("output")));
}

TEST(Lora, AdaptersStartAsPeftsAndTakeNoMemoryUntilUsed) {
  const std::int64_t before = sg::memory_stats().live_bytes;
  const auto layer = nn::make<nn::Linear>(400, 300);
  nn::add_lora(*layer, {.rank = 16});
  EXPECT_EQ(sg::memory_stats().live_bytes, before);

  const nn::Adapter adapter = nn::adapters_of(*layer).at(0);
  EXPECT_EQ(adapter.scale, 2);
  EXPECT_TRUE(identical(adapter.b, sg::zeros({300, 16})));
  EXPECT_EQ(adapter.a.shape(), (sg::Shape{16, 400}));
  EXPECT_NEAR(sg::max(adapter.a).item(), 0.05, 1e-4);
  EXPECT_NEAR(sg::min(adapter.a).item(), -0.05, 1e-4);
}

TEST(Lora, TargetsAreWholePathsOrTheirEndsAfterADot) {
  const auto paths_for = [](const std::vector<std::string>& targets) {
    const auto model = nn::make<nn::ModuleList<Reader>>(2);
    nn::add_lora(*model, {.targets = targets});
    return adapted_paths(*model);
  };
  EXPECT_EQ(paths_for({}).size(), 10U);
  EXPECT_THAT(paths_for({"1.up", "attention.in_proj", "1.up"}),
              ElementsAre("0.attention.in_proj", "1.attention.in_proj", "1.up"));
  for (const char* target : {"proj", "attention", ""})
    EXPECT_TRUE(
        fails_with([&] { paths_for({"up", target}); }, {"matches no", "in_proj, out_proj"}));
}

TEST(Lora, BadCallsAreRefusedAndChangeNothing) {
  const auto model = nn::make<Reader>();
  EXPECT_TRUE(fails_with([&] { nn::add_lora(*model, {.rank = 0}); }, {"rank"}));
  EXPECT_TRUE(fails_with([&] { nn::add_lora(*model, {.alpha = NAN}); }, {"alpha"}));
  EXPECT_TRUE(fails_with([&] { nn::add_lora(*model, {.dropout = 1}); }, {"dropout"}));
  EXPECT_TRUE(fails_with([&] { nn::add_lora(*model, {.targets = {"up", "q"}}); }, {"'q'"}));
  EXPECT_TRUE(fails_with([&] { nn::merge_lora(*model); }, {"no adapters"}));
  EXPECT_TRUE(model->up->weight.requires_grad());
  nn::add_lora(*model, {.targets = {"up"}});
  EXPECT_TRUE(fails_with([&] { nn::add_lora(*model, {.targets = {"down"}}); }, {"already has"}));
  EXPECT_TRUE(fails_with([] { nn::add_lora(*nn::make<nn::Embedding>(2, 2)); }, {"no Linear"}));
  on_ranks(2, [](sg::dist::ProcessGroup& world) {
    const sg::dist::DDP wrapped(nn::make<Reader>(), world);
    EXPECT_TRUE(fails_with([&] { nn::add_lora(*wrapped); }, {"already split or wrapped"}));
  });
}

TEST(Lora, AProductThatLeavesOutTheAdapterThrows) {
  const auto model = nn::make<Reader>();
  nn::add_lora(*model, {.targets = {"head"}});
  const Tensor x = sg::ones({2, 8});
  const Tensor& weight = model->head->weight;
  const std::vector<std::function<void()>> bypasses{
      [&] { sg::linear(x, weight); }, [&] { sg::matmul(x, weight.transpose(0, 1)); },
      [&] { sg::linear(x.to(sg::bfloat16), weight.to(sg::bfloat16)); },
      [&] { sg::linear(x, sg::cat({weight, sg::zeros({1, 8})})); },
      [&] { sg::linear_cross_entropy(x, weight, sg::tensor({0, 1})); }};
  for (const auto& bypass : bypasses) EXPECT_TRUE(fails_with(bypass, {"'head'", "LoRA adapter"}));
  EXPECT_TRUE(close(sg::linear(x, weight.full_tensor(), model->head->bias), model->head(x)));
  nn::merge_lora(*model);
  EXPECT_NO_THROW(bypasses[0]());
}

TEST(Lora, ATiedHeadIsAdaptedAloneAndCannotBeMerged) {
  const auto model = nn::make<Tied>();
  nn::add_lora(*model);
  const nn::Adapter adapter = nn::adapters_of(*model).at(0);
  nn::init::normal_(adapter.b);
  const Tensor ids = sg::tensor({3, 0});
  EXPECT_TRUE(close(model(ids), sg::linear(model->table(ids), adapter.merged_weight())));
  EXPECT_TRUE(fails_with([&] { nn::merge_lora(*model); }, {"'head' is tied"}));
}

TEST(Lora, DropoutActsOnTheAdaptersInputInTrainingOnly) {
  const auto layer = nn::make<nn::Linear>(1, 1, false);
  nn::add_lora(*layer, {.rank = 1, .alpha = 1, .dropout = 0.5});
  for (const Tensor& parameter : layer.parameters()) nn::init::ones_(parameter);
  const Tensor y = layer(sg::ones({1000, 1}));
  EXPECT_TRUE(sg::all((y == 1) | (y == 3)).item<bool>());
  EXPECT_NEAR(y.mean().item(), 2, 0.15);
  layer->eval();
  EXPECT_TRUE(identical(layer(sg::ones({9, 1})), sg::full({9, 1}, 2.0)));
}

TEST(Lora, A16BitModelGetsFloat32Adapters) {
  const auto layer = nn::make<nn::Linear>(8, 4);
  layer->to(sg::bfloat16);
  nn::add_lora(*layer);
  const nn::Adapter adapter = nn::adapters_of(*layer).at(0);
  nn::init::normal_(adapter.b, 0, 0.1);
  const Tensor x = sg::randn({3, 8}).to(sg::bfloat16);
  const Tensor y = layer(x, sg::Activation::relu);
  EXPECT_EQ(y.dtype(), sg::bfloat16);
  EXPECT_TRUE(close(y.to(sg::float32),
                    sg::relu(sg::linear(x.to(sg::float32), adapter.merged_weight()) + layer->bias),
                    2e-2));
  y.sum().backward();
  EXPECT_EQ(adapter.a.grad().dtype(), sg::float32);
  const Tensor merged = adapter.merged_weight();
  nn::merge_lora(*layer);
  EXPECT_TRUE(identical(layer->weight, merged.to(sg::bfloat16)));
}

}  // namespace
