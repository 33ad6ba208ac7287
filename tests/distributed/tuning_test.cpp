// LoRA and Muon under every layout. tests/nn and tests/optim compare one rank with peft and
// PyTorch.

#include <nlohmann/json.hpp>

#include "distributed/models.h"

namespace {

using namespace support;
using namespace sg::training;
namespace nn = sg::nn;
using sg::Tensor;
using sg::dist::ProcessGroup;

constexpr std::int64_t vocabulary_size = 11;  // which tensor parallelism splits unevenly

struct Layer : nn::Module {
  Tensor forward(const Tensor& x) const {
    const Tensor h = x + attention(x, x, x, nn::AttentionMasks{.is_causal = true});
    return h + down(up(mix(norm(h)), sg::Activation::gelu_tanh));
  }

  nn::Handle<nn::MultiheadAttention> attention = add<nn::MultiheadAttention>("attention", 8, 2);
  nn::Handle<nn::LayerNorm> norm = add<nn::LayerNorm>("norm", 8);
  nn::Handle<nn::Linear> mix = add<nn::Linear>("mix", 8, 7);  // no plan splits it
  nn::Handle<nn::Linear> up = add<nn::Linear>("up", 7, 12);
  nn::Handle<nn::Linear> down = add<nn::Linear>("down", 12, 8);
};

struct Speller : nn::Module {
  Tensor forward(const sg::dist::Stage& stage, Tensor x) const {
    if (stage.first) x = tokens(x);
    for (std::int64_t i = 0; i < blocks->size(); ++i) {
      if (stage.has(i)) x = recompute ? sg::checkpoint((*blocks)[i], x) : (*blocks)[i](x);
    }
    return stage.last ? head(x) : x;
  }
  static sg::dist::TensorPlan tensor_plan() {
    using enum sg::dist::TensorSplit;
    return {{"tokens", vocabulary},
            {"blocks.*.attention", heads},
            {"blocks.*.up", columns},
            {"blocks.*.down", rows},
            {"head", vocabulary}};
  }
  static sg::dist::PipelinePlan pipeline_plan() {
    return {.before = {"tokens"}, .blocks = "blocks", .after = {"head"}};
  }

  nn::Handle<nn::Embedding> tokens = add<nn::Embedding>("tokens", vocabulary_size, 8);
  nn::Handle<nn::ModuleList<Layer>> blocks = add<nn::ModuleList<Layer>>("blocks", 2);
  nn::Handle<nn::Linear> head = add<nn::Linear>("head", 8, vocabulary_size);
  bool recompute = false;
};

struct Recipe {
  std::optional<nn::LoraOptions> lora;
  bool muon = false;
  bool tied = false;
};

Distributed<Speller> make_speller(const Recipe& recipe, const Settings& settings,
                                  const ProcessGroup& world) {
  sg::manual_seed(5);
  return distribute(settings.layout, world, [&] {
    const auto model = nn::make<Speller>();
    model->recompute = settings.recompute;
    if (recipe.tied) model->head->weight = model->tokens->weight;
    if (recipe.lora) nn::add_lora(*model, *recipe.lora);
    return model;
  });
}

std::unique_ptr<sg::optim::Optimizer> make_optimizer(const Recipe& recipe,
                                                     const nn::Module& model) {
  if (!recipe.muon)
    return std::make_unique<sg::optim::SGD>(model.parameters(),
                                            sg::optim::SGDOptions{.lr = 0.3, .momentum = 0.5});
  std::vector<Tensor> matrices;
  std::vector<Tensor> others;
  for (const Tensor& p : model.parameters()) (p.dim() == 2 ? matrices : others).push_back(p);
  auto muon = std::make_unique<sg::optim::Muon>(matrices, sg::optim::MuonOptions{.lr = 0.02});
  // A key's bias has a gradient of rounding errors alone, which a small eps would magnify.
  muon->add_adamw_group(others, {.lr = 0.02, .eps = 1e-3});
  return muon;
}

Tensor spelling_ids() { return sg::randint(0, vocabulary_size, {12, 6}); }

void launch(Layout& layout, const std::function<void(ProcessGroup&)>& body) {
  layout.device = "cpu";
  on_ranks(layout.strategy == "dp" ? 1 : std::max(static_cast<int>(layout.ranks), 1),
           [&](ProcessGroup& world) {
             SCOPED_TRACE(layout.describe(world));
             body(world);
           });
}

/// The weights after four steps, on the last rank. `then` runs on every rank.
sg::StateDict train(const Recipe& recipe, Settings settings,
                    const std::function<void(const Distributed<Speller>&)>& then = {}) {
  sg::manual_seed(1);
  const Tensor ids = spelling_ids();
  settings.batch = 6;
  sg::StateDict weights;
  launch(settings.layout, [&](ProcessGroup& world) {
    const auto model = make_speller(recipe, settings, world);
    const auto optimizer = make_optimizer(recipe, *model);
    const auto loss = [&](const sg::dist::Batch& batch) {
      return sg::cross_entropy(model(batch.inputs).flatten(0, 1), batch.targets.flatten());
    };
    Trainer(model, *optimizer, settings,
            {.data = {ids.slice(1, 0, 5), ids.slice(1, 1)}, .loss = loss, .steps = 4, .clip = 1})
        .fit();
    const sg::StateDict own = sg::snapshot(model->state_dict());
    if (world.rank() == world.size() - 1) weights = own;
    if (then) then(model);
  });
  return weights;
}

const std::vector<Layout> every_layout{
    {.strategy = "dp", .ranks = 2},
    {.strategy = "ddp", .ranks = 3, .accumulate = 2},
    {.strategy = "zero1", .ranks = 2},
    {.strategy = "zero2", .ranks = 3},
    {.strategy = "fsdp", .ranks = 5},
    {.strategy = "hsdp", .ranks = 4, .shard_size = 2},
    {.ranks = 2, .tp = 2},
    {.ranks = 2, .pp = 2, .accumulate = 2},
    {.strategy = "ddp", .ranks = 4, .tp = 2},
    {.strategy = "fsdp", .ranks = 6, .tp = 2},
    {.strategy = "hsdp", .ranks = 8, .shard_size = 2, .tp = 2},
    {.strategy = "fsdp", .ranks = 8, .tp = 2, .pp = 2, .accumulate = 2}};

void expect_one_result(const Recipe& recipe, double tolerance) {
  const sg::StateDict expected = train(recipe, {});
  for (std::size_t i = 0; i < every_layout.size(); ++i) {
    SCOPED_TRACE(i);
    expect_same_state(train(recipe, {.layout = every_layout[i], .recompute = i % 2 == 0}), expected,
                      tolerance);
  }
}

const nn::LoraOptions everywhere{.rank = 3, .dropout = 0.2};

TEST(Tuning, LoraTrainsOnlyAdaptersAndAlikeOnEveryLayout) {
  const sg::StateDict start = train({everywhere}, {.stop_after = 1});
  for (const auto& [name, tensor] : train({everywhere}, {}))
    EXPECT_EQ(!close(tensor, start.at(name)), name.find("lora_") != std::string::npos) << name;
  expect_one_result({everywhere}, 1e-5);
}

TEST(Tuning, LoraMayLeaveAStageWithNothingToTrain) {
  expect_one_result({.lora = {{.targets = {"1.down", "head"}}}, .tied = true}, 1e-5);
  expect_one_result({.lora = {{.targets = {"0.attention.in_proj"}}}}, 1e-5);
}

TEST(Tuning, LoraFollowsFloat32UnderAutocast) {
  const sg::StateDict expected = train({everywhere}, {});
  for (Layout layout : {Layout(), every_layout[3], every_layout.back()}) {
    layout.precision = "bf16";
    expect_same_state(train({everywhere}, {.layout = layout}), expected, 2e-2);
  }
}

TEST(Tuning, MergingKeepsTheOutputsOnEveryLayout) {
  sg::manual_seed(2);
  const Tensor ids = spelling_ids();
  for (const Layout& layout : every_layout) {
    train({everywhere}, {.layout = layout, .stop_after = 1},
          [&](const Distributed<Speller>& model) {
            const sg::NoGrad no_grad;
            model->eval();
            const Tensor before = model(ids);
            const nn::Adapter packed = nn::adapters_of(*model).at(0);
            const Tensor merged = packed.merged_weight();
            if (layout.strategy == "dp") {
              EXPECT_TRUE(fails_with([&] { nn::merge_lora(*model); }, {"DataParallel"}));
              return;
            }
            nn::merge_lora(*model);
            EXPECT_TRUE(identical(packed.weight.full_tensor(), merged));
            EXPECT_EQ(model->state_dict().size(), nn::make<Speller>()->sharded_state_dict().size());
            EXPECT_TRUE(close(model(ids), before));
          });
  }
}

TEST(Tuning, MuonGivesOneRanksResultOnEveryLayout) {
  expect_one_result({.muon = true}, 1e-4);
  for (const Recipe& recipe : {Recipe{.muon = true, .tied = true}, Recipe{everywhere, true}})
    expect_same_state(train(recipe, {.layout = every_layout.back()}), train(recipe, {}), 1e-4);
}

TEST(Tuning, AdaptersOfCrossAttentionAndOfWholeLayersWithSplitInputsTrainAlike) {
  const auto tuned = [](const ProcessGroup& group) {
    using enum sg::dist::TensorSplit;
    sg::manual_seed(4);
    const auto layer = nn::make<Layer>();
    nn::add_lora(*layer, {.rank = 2});
    layer->down->weight.requires_grad_();
    sg::dist::parallelize(*layer, group, {{"attention", heads}, {"up", columns}});
    const auto optimizer = make_optimizer({.muon = true}, *layer);
    const Tensor x = sg::sin(sg::pow(sg::arange(96), 2)).view({2, 6, 8});
    for (int step = 0; step < 3; ++step) {
      optimizer->zero_grad();
      sg::sin(layer(layer->attention(x, sg::cos(x), x * x))).sum().backward();
      optimizer->step();
    }
    return layer->state_dict();
  };
  on_ranks(2, [&](ProcessGroup& world) {
    expect_same_state(tuned(world), tuned(world.split(world.rank())), 1e-4);
  });
}

TEST(Tuning, RunsResumeOnOtherLayouts) {
  for (const Recipe& recipe : {Recipe{everywhere}, Recipe{.muon = true}}) {
    const TemporaryFolder folder;
    const std::string run = folder / "run";
    sg::StateDict weights;
    std::int64_t step = 0;
    for (const std::size_t layout : {11, 1, 9, 7})
      weights =
          train(recipe,
                {.layout = every_layout[layout], .save = run, .resume = run, .stop_after = ++step});
    expect_same_state(weights, train(recipe, {}), 1e-4);
  }
}

TEST(Tuning, MuonOrthogonalisesEachMatrixOnceAndSharesTheWork) {
  for (const Layout& layout : every_layout) {
    const TemporaryFolder folder;
    train({.muon = true}, {.layout = layout, .trace = folder / "trace.json", .stop_after = 1});
    std::map<int, int> by_rank;
    int total = 0;
    const auto trace = nlohmann::json::parse(read_file(folder / "trace.json"));
    for (const auto& event : trace["traceEvents"]) {
      if (event["name"] != "Newton-Schulz") continue;
      ++by_rank[event["pid"]];
      ++total;
    }
    SCOPED_TRACE(layout.strategy + " on " + std::to_string(layout.ranks));
    EXPECT_EQ(total, 12);
    if (layout.strategy == "dp") continue;
    EXPECT_EQ(std::ssize(by_rank), layout.ranks);
    for (const auto& [rank, count] : by_rank) EXPECT_LE(count, 12 / layout.ranks + 2);
  }
}

/// Gives each parameter this rank's part of a gradient that depends on `seed`.
void give_gradients(const nn::Module& model, int seed) {
  for (const Tensor& parameter : model.parameters()) {
    const sg::Shape shape = parameter.full_shape();
    const Tensor part = sg::state_like(parameter);
    sg::sharding::assign(part, sg::sin(sg::pow(sg::arange(shape.numel()), 2) + seed).view(shape));
    parameter.set_grad(part.local());
  }
}

TEST(Tuning, MuonGivesTheSameBitsForTheSameGradientsWithoutTensorParallelism) {
  const Recipe recipe{.muon = true};
  sg::StateDict expected;
  for (Layout layout : every_layout) {
    if (layout.tp > 1) continue;
    launch(layout, [&](ProcessGroup& world) {
      const auto model = make_speller(recipe, {.layout = layout}, world);
      const auto optimizer = make_optimizer(recipe, *model);
      for (const int step : {0, 1}) {
        give_gradients(*model, step);
        optimizer->step();
      }
      sg::StateDict weights = model->state_dict();
      std::erase_if(weights, [](const auto& named) { return named.second.dim() != 2; });
      if (layout.strategy == "dp") expected = weights;  // the first, and on one rank
      expect_same_state(weights, expected, 0);
    });
  }
}

TEST(Tuning, MuonWorksThroughLargeMatricesInRounds) {
  const auto stepped = [](const ProcessGroup& group) {
    const auto tables = nn::make<nn::ModuleList<nn::Embedding>>();
    for (const std::int64_t width : {2, 1, 3})
      nn::init::zeros_(tables->append(nn::make<nn::Embedding>(1 << 21, width))->weight);
    const sg::dist::FSDP model(tables, group);
    give_gradients(*model, 0);
    sg::optim::Muon(model.parameters(), {.lr = 1, .ns_steps = 1}).step();
    return model->state_dict();
  };
  on_ranks(2, [&](ProcessGroup& world) {
    for (const sg::StateDict alone = stepped(world.split(world.rank()));
         const auto& [name, weight] : stepped(world))
      EXPECT_TRUE(sg::all(weight == alone.at(name)).item<bool>()) << name;
  });
}

TEST(Tuning, MuonCountsAMissingPartOfAGradientAsZeros) {
  const auto step_with = [](const std::function<Tensor(const Tensor&)>& instead) {
    sg::StateDict weights;
    on_ranks(2, [&](ProcessGroup& world) {
      const sg::dist::FSDP model(make_stack(2, 8), world);
      const Tensor& weight = (*model->blocks)[0]->layer->weight;
      const Tensor& unused = (*model->blocks)[1]->layer->weight;
      give_gradients(*model, 0);
      unused.set_grad({});
      if (world.rank() == 1) weight.set_grad(instead(weight.grad()));
      sg::optim::Muon({unused, weight}, {.lr = 0.1}).step();
      const sg::StateDict own = model->state_dict();
      if (world.rank() == 0) weights = own;
    });
    return weights;
  };
  expect_same_state(step_with([](const Tensor& /*grad*/) { return Tensor(); }),
                    step_with(sg::zeros_like), 0);
}

TEST(Tuning, ReplicasWithGradientsOfTheirOwnTakeStepsOfTheirOwn) {
  on_ranks(3, [](ProcessGroup& world) {
    const auto stepped = [&](const nn::Handle<Stack>& model) {
      give_gradients(*model, world.rank());
      if (world.rank() == 2) model->zero_grad();
      sg::optim::Muon({(*model->blocks)[0]->layer->weight}, {.lr = 0.1}).step();
      return model->state_dict();
    };
    const sg::dist::DDP wrapped(make_stack(1, 4), world);
    expect_same_state(stepped(wrapped), stepped(make_stack(1, 4)), 0);
  });
}

}  // namespace
