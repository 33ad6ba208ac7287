// A microbatch may use none of a stage's parameters, as under LayerDrop.

#include "distributed/models.h"

namespace {

using namespace support;
using sg::dist::Batch;
using sg::training::Layout;

/// The first stage has a block and nothing else, so where it skips that, it has no backward at all.
struct Skipping : sg::nn::Module {
  explicit Skipping(std::int64_t skipped) : skipped(skipped) {}

  sg::Tensor forward(const sg::dist::Stage& stage, sg::Tensor x, const sg::Tensor& skips) const {
    for (std::int64_t i = 0; i < blocks->size(); ++i) {
      if (stage.has(i) && (i != skipped || skips.item() == 0)) x = (*blocks)[i](x);
    }
    return x;
  }
  static sg::dist::PipelinePlan pipeline_plan() { return {.blocks = "blocks"}; }

  std::int64_t skipped;
  sg::nn::Handle<sg::nn::ModuleList<Block>> blocks = add<sg::nn::ModuleList<Block>>("blocks", 3, 4);
};

/// The weights after a step on four microbatches of one sample, of which those in `skips` skip.
sg::StateDict after_skipping(Layout layout, std::int64_t block, const sg::Tensor& skips) {
  if (!layout.exact) layout.accumulate = 4 * layout.pp / layout.ranks;
  sg::StateDict state;
  on_ranks(
      static_cast<int>(layout.ranks),
      [&](sg::dist::ProcessGroup& world) {
        sg::manual_seed(1);
        const auto model = sg::training::distribute<Skipping>(layout, world, block);
        sg::dist::DataLoader loader({sg::sin(sg::arange(16)).view({4, 4}), skips},
                                    model.data_group(),
                                    {.global_batch = 4, .microbatch = layout.microbatch});
        compute_gradients(model, *loader.begin(), [&](const Batch& part) {
          return sg::pow(model(part.inputs, part.targets), 2).mean();
        });
        const sg::StateDict own = after_a_step(model.module());
        if (world.rank() == 0) state = own;
      },
      20);
  return state;
}

class SkippingStages : public testing::TestWithParam<bool> {
 protected:
  static void expect_as_one_rank(Layout layout, const sg::Tensor& skips) {
    layout.exact = GetParam();
    layout.microbatch = GetParam() ? 1 : 0;
    for (const std::int64_t block : {0, 1}) {
      SCOPED_TRACE(layout.strategy + ", block " + std::to_string(block));
      const Layout alone{.ranks = 1, .exact = layout.exact, .microbatch = layout.microbatch};
      expect_same_state(after_skipping(layout, block, skips), after_skipping(alone, block, skips),
                        layout.exact ? 0 : 1e-5);
    }
  }
};

TEST_P(SkippingStages, KeepTheGradientsOfEarlierMicrobatches) {
  expect_as_one_rank({.ranks = 3, .pp = 3}, sg::tensor({0, 0, 0, 1}));
  // The last microbatch of both data-parallel ranks.
  const sg::Tensor last = GetParam() ? sg::tensor({0, 0, 1, 1}) : sg::tensor({0, 1, 0, 1});
  for (const char* strategy : {"ddp", "zero1", "fsdp"})
    expect_as_one_rank({.strategy = strategy, .ranks = 6, .pp = 3}, last);
  expect_as_one_rank({.strategy = "hsdp", .ranks = 6, .shard_size = 1, .pp = 3}, last);
}

TEST_P(SkippingStages, MayDifferBetweenTheRanksOfDdp) {
  for (const sg::Tensor& skips : {sg::tensor({0, 1, 0, 0}), sg::tensor({1, 0, 1, 0})})
    expect_as_one_rank({.strategy = "ddp", .ranks = 6, .pp = 3}, skips);
}

INSTANTIATE_TEST_SUITE_P(UsualAndExact, SkippingStages, testing::Bool());

}  // namespace
