// Whatever trains can be saved, gathered and resumed: random uneven sizes on random meshes.

#include <fmt/core.h>

#include <random>

#include "distributed/models.h"

namespace {

using namespace support;
using sg::Tensor;
using sg::dist::ProcessGroup;
using sg::training::Layout;

struct UnevenSizes {
  std::int64_t vocab, width, hidden, blocks;
  bool tied;
};

struct UnevenBlock : sg::nn::Module {
  explicit UnevenBlock(const UnevenSizes& sizes)
      : up(add<sg::nn::Linear>("up", sizes.width, sizes.hidden)),
        down(add<sg::nn::Linear>("down", sizes.hidden, sizes.width)) {}
  Tensor forward(const Tensor& x) const { return x + down(sg::tanh(up(x))); }

  sg::nn::Handle<sg::nn::Linear> up;
  sg::nn::Handle<sg::nn::Linear> down;
};

struct UnevenModel : sg::nn::Module {
  explicit UnevenModel(const UnevenSizes& sizes)
      : tokens(add<sg::nn::Embedding>("tokens", sizes.vocab, sizes.width)),
        blocks(add<sg::nn::ModuleList<UnevenBlock>>("blocks", sizes.blocks, sizes)),
        head(add<sg::nn::Linear>("head", sizes.width, sizes.vocab)) {
    if (sizes.tied) head->weight = tokens->weight;
  }
  Tensor forward(const sg::dist::Stage& stage, Tensor x) const {
    if (stage.first) x = tokens(x);
    for (std::int64_t i = 0; i < blocks->size(); ++i) {
      if (stage.has(i)) x = (*blocks)[i](x);
    }
    return stage.last ? head(x) : x;
  }
  static sg::dist::TensorPlan tensor_plan() {
    using enum sg::dist::TensorSplit;
    return {{"tokens", vocabulary},
            {"head", vocabulary},
            {"blocks.*.up", columns},
            {"blocks.*.down", rows}};
  }
  static sg::dist::PipelinePlan pipeline_plan() { return {{"tokens"}, "blocks", {"head"}}; }

  sg::nn::Handle<sg::nn::Embedding> tokens;
  sg::nn::Handle<sg::nn::ModuleList<UnevenBlock>> blocks;
  sg::nn::Handle<sg::nn::Linear> head;
};

Layout random_mesh(std::mt19937& dice) {
  const auto up_to = [&](int most) { return 1 + static_cast<std::int64_t>(dice() % most); };
  const std::array strategies{"ddp", "zero1", "zero2", "fsdp", "hsdp"};
  Layout layout{
      .strategy = strategies[dice() % 5], .tp = up_to(3), .pp = up_to(3), .device = "cpu"};
  if (layout.strategy == "hsdp") layout.shard_size = up_to(2);
  layout.ranks =
      layout.tp * layout.pp * (layout.strategy == "hsdp" ? 2 * layout.shard_size : up_to(3));
  return layout;
}

/// Trains from where `folder` stands up to step `last`, and returns the whole weights.
sg::StateDict train_uneven(const UnevenSizes& sizes, const Layout& layout,
                           const std::string& folder, std::int64_t last) {
  sg::StateDict weights;
  on_ranks(static_cast<int>(layout.ranks), [&](ProcessGroup& world) {
    sg::manual_seed(1);
    const auto model = sg::training::distribute<UnevenModel>(layout, world, sizes);
    sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
    std::vector<std::int64_t> ids(5);
    for (std::size_t i = 0; i < ids.size(); ++i)
      ids[i] = static_cast<std::int64_t>(i * 7) % sizes.vocab;
    const auto loss = [&](const sg::dist::Batch& batch) {
      return sg::cross_entropy(model(batch.inputs), batch.targets);
    };
    sg::training::Trainer(
        model, optimizer, {.batch = 5, .layout = layout, .save = folder, .resume = folder},
        {.data = {sg::from_data(ids), sg::from_data(ids)}, .loss = loss, .steps = last})
        .fit();
    const sg::StateDict whole = model->state_dict();
    if (world.rank() == 0) weights = whole;
  });
  return weights;
}

TEST(Placement, UnevenSizesSaveAndResumeOnAnyMesh) {
  const char* more = std::getenv("SHARDGRAD_RANDOM_MODELS");
  const int cases = more != nullptr ? std::stoi(more) : 16;
  for (int seed = 0; seed < cases; ++seed) {
    std::mt19937 dice(seed);
    const auto from = [&](int least, int most) {
      return least + static_cast<std::int64_t>(dice() % (most - least + 1));
    };
    const UnevenSizes sizes{from(3, 40), from(1, 9), 6 * from(1, 3), from(3, 5), seed % 2 == 0};
    const TemporaryFolder folder;
    std::int64_t step = 0;
    sg::StateDict weights;
    while (step < 2) {
      const Layout mesh = random_mesh(dice);
      SCOPED_TRACE(fmt::format("seed {}: {} on {} ranks, tp {}, pp {}", seed, mesh.strategy,
                               mesh.ranks, mesh.tp, mesh.pp));
      ASSERT_NO_THROW(weights = train_uneven(sizes, mesh, folder / "run", ++step));
    }
    SCOPED_TRACE(fmt::format("seed {}", seed));
    expect_same_state(weights, train_uneven(sizes, {.ranks = 1, .device = "cpu"}, "", step));
    const sg::dist::Checkpoint saved(sg::dist::Checkpoint::list(folder / "run").at(0));
    expect_same_state(saved.state("model"), weights, 0);
  }
}

}  // namespace
