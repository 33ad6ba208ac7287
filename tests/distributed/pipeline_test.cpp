#include "distributed/models.h"

namespace {

using namespace support;
namespace dist = sg::dist;
using dist::PipelineSchedule;
using dist::ProcessGroup;
using sg::Tensor;

constexpr std::int64_t width = 32;
constexpr std::array schedules{PipelineSchedule::gpipe, PipelineSchedule::one_forward_one_backward};
const dist::PipelinePlan plan{.before = {"scale"}, .blocks = "blocks", .after = {"scale"}};

/// The scale is tied between the first and the last stage.
struct Staged : Stack {
  using Stack::Stack;
  Tensor forward(const dist::Stage& stage, Tensor x) const {
    if (stage.first) x = x * scale;
    for (std::int64_t i = 0; i < blocks->size(); ++i) {
      if (stage.has(i)) x = (*blocks)[i](x);
    }
    return stage.last ? sg::sin(x * scale).mean() : x;
  }
};

sg::nn::Handle<Staged> make_staged(std::int64_t blocks = 6) {
  sg::manual_seed(1);
  return sg::nn::make<Staged>(blocks, width);
}

/// Microbatches differ in size.
Tensor microbatch(std::int64_t index) {
  return input_of(static_cast<int>(index), width).slice(0, index % 2);
}

TEST(Pipeline, SchedulesArePlainData) {
  const auto text = [](PipelineSchedule schedule, int stage) {
    std::string steps;
    for (const auto [backward, index] : dist::pipeline_actions(schedule, stage, 3, 4))
      steps += (backward ? "B" : "F") + std::to_string(index);
    return steps;
  };
  EXPECT_EQ(text(schedules[0], 2), "F0F1F2F3B0B1B2B3");
  EXPECT_EQ(text(schedules[1], 0), "F0F1F2B0F3B1B2B3");
  EXPECT_EQ(text(schedules[1], 2), "F0B0F1B1F2B2F3B3");
}

TEST(Pipeline, MatchesOneRankOverTwoStepsOfAccumulation) {
  for (const PipelineSchedule schedule : schedules) {
    for (const bool frozen_start : {false, true}) {
      on_ranks(3, [&](ProcessGroup& world) {
        const auto plain = make_staged();
        const auto model = make_staged();
        for (const auto& each : {plain, model}) {
          each->scale.requires_grad_(!frozen_start);
          for (const int block : {0, 1}) (*each->blocks)[block]->requires_grad_(!frozen_start);
        }
        dist::Pipeline pipeline(world, sg::cpu, schedule);
        pipeline.partition(*model, plan);
        const auto forward = [&](std::int64_t i, const Tensor& input) {
          return model(pipeline.stage(), input.defined() ? input : microbatch(i));
        };
        for (const std::int64_t count : {5, 1}) {
          pipeline.step(dist::Parallel(model), count, forward);
          for (std::int64_t i = 0; i < count; ++i) plain(dist::Stage{}, microbatch(i)).backward();
        }
        EXPECT_NEAR(sg::optim::grad_norm(model.parameters()).item(),
                    sg::optim::grad_norm(plain.parameters()).item(), 1e-5);
        expect_same_state(after_a_step(*model), after_a_step(*plain));
        EXPECT_TRUE(close(pipeline.evaluate([&](const Tensor& input) { return forward(0, input); }),
                          plain(dist::Stage{}, microbatch(0))));
      });
    }
  }
}

TEST(Pipeline, AStageHoldsItsBlocksAndAtMostAsManyMicrobatchesAsStages) {
  on_ranks(3, [](ProcessGroup& world) {
    for (const PipelineSchedule schedule : schedules) {
      const auto model = make_staged();
      dist::Pipeline pipeline(world, sg::cpu, schedule);
      pipeline.partition(*model, plan);
      // Every tensor that a microbatch saves keeps its token alive.
      std::vector<std::weak_ptr<int>> tokens;
      std::int64_t most_held = 0;
      pipeline.step(dist::Parallel(model), 8, [&](std::int64_t i, const Tensor& input) {
        const auto token = std::make_shared<int>();
        tokens.push_back(token);
        most_held =
            std::max(most_held, std::ranges::count(tokens, false, &std::weak_ptr<int>::expired));
        const sg::SavedTensorHooks watching(
            [token](const Tensor& saved) { return [token, saved] { return saved; }; });
        return model(pipeline.stage(), input.defined() ? input : microbatch(i));
      });
      EXPECT_EQ(most_held, schedule == PipelineSchedule::gpipe ? 8 : 3 - world.rank());
      EXPECT_EQ(sg::memory_stats().live(sg::MemoryKind::weights),
                4 * (2 * (width * width + width) + (world.rank() == 1 ? 0 : width)));
    }
  });
}

TEST(Pipeline, TakesAnUnusedParameterAndStepsUnderNoSync) {
  struct WithSpare : Staged {
    WithSpare() : Staged(2, width) { add_parameter("spare", sg::Shape{3}); }
  };
  const TemporaryFolder folder;
  on_ranks(4, [&](ProcessGroup& world) {
    const auto make = [] {
      sg::manual_seed(1);
      return sg::nn::make<WithSpare>();
    };
    const auto plain = make();
    const dist::Mesh mesh(world, {{"pp", 2}, {"dp", 2}});
    dist::Pipeline pipeline(mesh["pp"]);
    const auto inner = make();
    pipeline.partition(*inner,
                       {.before = {"scale"}, .blocks = "blocks", .after = {"scale", "spare"}});
    const dist::FSDP model(inner, mesh["dp"], {.sharding_strategy = dist::ShardingStrategy::zero1});
    for (const int part : {0, 1}) {
      const auto accumulating = model.no_sync(part == 0);
      pipeline.step(model, 1, [&](std::int64_t, const Tensor& input) {
        return model(pipeline.stage(), input.defined() ? input : microbatch(part));
      });
      plain(dist::Stage{}, microbatch(part)).backward();
    }
    expect_same_state(after_a_step(*model), after_a_step(*plain));

    sg::optim::Adam optimizer(model.parameters());
    optimizer.step();
    EXPECT_FALSE(optimizer.state_dict().contains("state.1.step"));
    dist::Checkpointer checkpoints(world);
    checkpoints.add("optimizer", optimizer);
    EXPECT_NO_THROW(checkpoints.save(folder.path(), 1));
  });
}

TEST(Pipeline, RefusesWhatCannotBeCut) {
  on_ranks(3, [](ProcessGroup& world) {
    dist::Pipeline pipeline(world);
    EXPECT_TRUE(fails_with([&] { pipeline.partition(*make_staged(2), plan); },
                           {"3 stages are more than the 2 blocks"}));
    EXPECT_TRUE(fails_with([&] { pipeline.partition(*make_staged(), {.blocks = "blocks"}); },
                           {"gives scale to no stage"}));
    const auto model = make_staged(3);
    pipeline.partition(*model, plan);
    EXPECT_TRUE(fails_with([&] { (*model->blocks)[(world.rank() + 1) % 3](microbatch(0)); },
                           {"belongs to stage"}));
  });
}

}  // namespace
