// Any model on any layout gives the weights of one rank, or an error. SHARDGRAD_RANDOM_MODELS sets
// how many models are drawn, and a failure names its seed.

#include "distributed/random_models.h"

#include <fmt/core.h>

#include <cstdlib>
#include <iostream>

#include "distributed/models.h"

namespace random_models {
namespace {

namespace dist = sg::dist;

struct Layout {
  int tp = 1;
  int pp = 1;
  int dp = 1;
  int strategy = 0;  // DDP, or one more than a sharding strategy
  int microbatches = 1;
  dist::PipelineSchedule schedule{};
  int cp = 1;
  bool sequence_parallel = false;
  sg::Recompute policy = sg::Recompute::full;

  int ranks() const { return tp * pp * dp * cp; }
};

Layout layout_for(unsigned seed) {
  Dice dice(~seed);
  Layout layout{.tp = 1 + dice.below(3), .pp = 1 + dice.below(2)};
  if (layout.tp * layout.pp == 1) layout.tp = 2;
  layout.dp = layout.tp * layout.pp < 6 ? 1 + dice.below(2) : 1;
  layout.strategy = std::min(dice.below(6), 3);
  layout.microbatches = 1 + dice.below(2);
  layout.schedule = static_cast<dist::PipelineSchedule>(dice.below(2));
  if (layout.ranks() <= 4 && dice.one_in(2)) layout.cp = 2;
  layout.sequence_parallel = dice.one_in(2);
  if (dice.one_in(2)) layout.policy = sg::Recompute::selective;
  return layout;
}

sg::nn::Handle<Model> make_model(unsigned seed) {
  sg::manual_seed(seed);
  auto model = sg::nn::make<Model>(seed, layout_for(seed).tp, layout_for(seed).pp == 1);
  model->to(sg::float64);
  return model;
}

sg::StateDict train(unsigned seed, const Layout& layout, const dist::ProcessGroup& world) {
  const auto plain = make_model(seed);
  const dist::Mesh mesh(
      world, {{"pp", layout.pp}, {"dp", layout.dp}, {"cp", layout.cp}, {"tp", layout.tp}});
  dist::parallelize(*plain, mesh["tp"], plain->tensor_plan);
  // A later stage's first block gets its input whole, and splits its output.
  const dist::SequencePlan sequence{.after = {"drop", "blocks.*"}};
  dist::split_context(*plain, mesh["cp"], sequence);
  if (layout.sequence_parallel) dist::split_sequence(*plain, mesh["tp"], sequence);
  plain->policy = layout.policy;
  dist::Pipeline pipeline(mesh["pp"], sg::cpu, layout.schedule);
  pipeline.partition(*plain, {.before = {"tokens"}, .blocks = "blocks", .after = {"head"}});
  const auto sharding = static_cast<dist::ShardingStrategy>(std::max(layout.strategy - 1, 0));
  const dist::Parallel<Model> model =
      layout.strategy == 0 ? dist::Parallel<Model>(dist::DDP(plain, mesh["dp"]))
                           : dist::FSDP(plain, mesh["dp"], {.sharding_strategy = sharding});

  const sg::Tensor ids =
      (3.4 + 3.4 * sg::sin(sg::arange(7 * (positions + 1)))).to(sg::int64).view({7, -1});
  sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.5});
  for (const dist::Batch& batch :
       dist::DataLoader({ids.slice(1, 0, -1), ids.slice(1, 1)}, mesh["dp"], {.global_batch = 4})) {
    optimizer.zero_grad();
    pipeline.step(model, layout.microbatches, [&](std::int64_t part, const sg::Tensor& received) {
      const auto [x, y, weight] = batch.microbatch(part, layout.microbatches);
      const sg::Tensor out = model(pipeline.stage(), received.defined() ? received : x, y);
      return pipeline.stage().last ? out * weight : out;
    });
    sg::optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
  }
  return model->state_dict();
}

/// Whether the layout took the model.
bool trains_as_one_rank(unsigned seed) {
  const Layout layout = layout_for(seed);
  const std::string about = fmt::format(
      "seed {}: tp {}, sequence parallel {}, cp {}, pp {}, dp {} with strategy {}, {} "
      "microbatches{}",
      seed, layout.tp, layout.sequence_parallel, layout.cp, layout.pp, layout.dp, layout.strategy,
      layout.microbatches, make_model(seed)->text());
  sg::StateDict expected;
  support::on_ranks(1, [&](dist::ProcessGroup& world) { expected = train(seed, {}, world); });
  try {
    support::on_ranks(layout.ranks(), [&](dist::ProcessGroup& world) {
      SCOPED_TRACE(about);
      support::expect_same_state(train(seed, layout, world), expected, 1e-9);
    });
    return true;
  } catch (const sg::Error& error) {
    EXPECT_THAT(error.what(), testing::ContainsRegex("^[a-z_0-9]+: cannot .*make_whole")) << about;
    return false;
  }
}

TEST(RandomModels, GiveOneRanksWeightsOrAnError) {
  const char* asked = std::getenv("SHARDGRAD_RANDOM_MODELS");
  const unsigned count = asked != nullptr ? std::stoul(asked) : 48;
  unsigned refused = 0;
  unsigned plain = 0;
  unsigned plain_refused = 0;
  for (unsigned seed = 0; seed < count; ++seed) {
    const unsigned is_refused = trains_as_one_rank(seed) ? 0 : 1;
    const unsigned is_plain = make_model(seed)->plain() ? 1 : 0;
    refused += is_refused;
    plain += is_plain;
    plain_refused += is_plain * is_refused;
  }
  std::cout << fmt::format(
      "refused {} of {} models, and {} of the {} that leave split features to elementwise ops, "
      "norms and products\n",
      refused, count, plain_refused, plain);
  EXPECT_LT(plain_refused, 0.1 * plain);
  EXPECT_LT(refused, 0.4 * count);
}

}  // namespace
}  // namespace random_models
