#include "distributed/models.h"

namespace {

using namespace support;
using sg::dist::DDP;
using sg::dist::ProcessGroup;

constexpr std::int64_t width = 8;
const sg::dist::DDPOptions bucket_per_block{.bucket_cap_mb = (width * width + width) * 4 / 0x1p20};

sg::StateDict reference(int ranks, const std::function<void(Stack&, int rank)>& prepare = {}) {
  const auto model = make_stack(3, width);
  for (int rank = 0; rank < ranks; ++rank) {
    if (prepare) prepare(*model, rank);
    (model(input_of(rank, width)).sum() / ranks).backward();
  }
  return after_a_step(*model);
}

TEST(Ddp, AveragesAndStartsEachBucketWhileBackwardGoesOn) {
  on_ranks(3, [](ProcessGroup& world) {
    const DDP model(make_stack(3, width), world, bucket_per_block);
    const std::int64_t before = world.stats().all_reduces;
    const sg::Tensor input = input_of(world.rank(), width).requires_grad_();
    std::int64_t started_during_backward = 0;
    input.register_hook([&](const sg::Tensor&) {
      started_during_backward = world.stats().all_reduces - before;
      return sg::Tensor();
    });
    model(input).sum().backward();
    EXPECT_EQ(started_during_backward, 3);
    EXPECT_EQ(world.stats().all_reduces - before, 4 + 1);  // and the vote on unused parameters
    expect_same_state(after_a_step(*model), reference(3));
  });
}

TEST(Ddp, GradientsLiveInTheBuckets) {
  on_ranks(2, [](ProcessGroup& world) {
    const DDP model(make_stack(4, 64), world);
    const std::int64_t state = 2 * 4 * (4 * (64 * 64 + 64) + 64);
    sg::reset_peak_memory_stats();
    model(input_of(world.rank(), 64)).sum().backward();
    EXPECT_GE(sg::memory_stats().live_bytes, state);
    EXPECT_LT(sg::memory_stats().peak_bytes, state + 64 * 64 * 4);
  });
}

TEST(Ddp, StartsFromTheFirstRanksValues) {
  on_ranks(2, [](ProcessGroup& world) {
    sg::manual_seed(1 + world.rank());
    const auto own = sg::nn::make<Stack>(3, width);
    if (world.rank() == 1) own->scale.detach().fill_(9);
    expect_same_state(DDP(own, world)->state_dict(), make_stack(3, width)->state_dict(), 0);
  });
}

TEST(Ddp, UnusedParametersNeedNoFlag) {
  const auto route = [](Stack& model, int rank) {
    model.route = rank == 0 ? std::vector<std::int64_t>{0, 2} : std::vector<std::int64_t>{0};
  };
  on_ranks(2, [&](ProcessGroup& world) {
    const DDP model(make_stack(3, width), world, bucket_per_block);
    model(input_of(5, width)).sum().backward();  // leaves old values in every bucket
    model->zero_grad();
    route(*model, world.rank());
    model(input_of(world.rank(), width)).sum().backward();
    EXPECT_FALSE((*model->blocks)[1]->layer->weight.grad().defined());
    expect_same_state(after_a_step(*model), reference(2, route));
  });
}

TEST(Ddp, MicrobatchesUnderNoSyncReduceEachBucketOnce) {
  on_ranks(2, [](ProcessGroup& world) {
    const DDP model(make_stack(3, width), world, bucket_per_block);
    const std::int64_t before = world.stats().all_reduces;
    for (int part = 0; part < 4; ++part) {
      const auto accumulating = model.no_sync(part < 3);
      (model(input_of(4 * world.rank() + part, width)).sum() / 4).backward();
    }
    EXPECT_EQ(world.stats().all_reduces - before, 4 + 1);
    expect_same_state(after_a_step(*model), reference(8));
  });
}

TEST(Ddp, ABlockInTwoCheckpointsIsReducedOnceEvenBypassingTheWrapper) {
  const auto twice = [](Stack& model, int /*rank*/) { model.route = {0, 2, 0}; };
  on_ranks(2, [&](ProcessGroup& world) {
    const DDP model(make_stack(3, width), world, bucket_per_block);
    twice(*model, 0);
    model->recompute = true;
    const std::int64_t before = world.stats().all_reduces;
    model->forward(input_of(world.rank(), width)).sum().backward();
    EXPECT_EQ(world.stats().all_reduces - before, 4 + 1);
    expect_same_state(after_a_step(*model), reference(2, twice));
  });
}

TEST(Ddp, FollowsFreezingAndThawingAfterWrapping) {
  on_ranks(2, [](ProcessGroup& world) {
    const auto inner = make_stack(3, width);
    (*inner->blocks)[0]->requires_grad_(false);
    const DDP model(inner, world);
    (*inner->blocks)[0]->requires_grad_(true);
    (*inner->blocks)[1]->requires_grad_(false);
    model(input_of(world.rank(), width)).sum().backward();
    expect_same_state(after_a_step(*model), reference(2, [](Stack& plain, int) {
                        (*plain.blocks)[1]->requires_grad_(false);
                      }));
  });
}

TEST(Ddp, CompressionHalvesTheTrafficAndAHookSeesEachBucket) {
  on_ranks(2, [](ProcessGroup& world) {
    const auto step = [&](const sg::dist::CommHook& hook, double tolerance) {
      const DDP model(make_stack(3, width), world,
                      {.bucket_cap_mb = bucket_per_block.bucket_cap_mb, .comm_hook = hook});
      const std::int64_t before = world.stats().bytes_sent;
      model(input_of(world.rank(), width)).sum().backward();
      world.barrier();
      expect_same_state(after_a_step(*model), reference(2), tolerance);
      return world.stats().bytes_sent - before;
    };
    const std::int64_t plain = step({}, 1e-5);
    constexpr std::int64_t parameters = 3 * (width * width + width) + width;
    EXPECT_EQ(plain - step(sg::dist::fp16_compress_hook, 4e-3), 2 * parameters);
    EXPECT_EQ(plain - step(sg::dist::bf16_compress_hook, 3e-2), 2 * parameters);
    std::int64_t seen = 0;
    step(
        [&](const sg::Tensor& bucket, const ProcessGroup& group) {
          seen += bucket.numel();
          group.all_reduce(bucket);
          return [=] { bucket.div_(group.size()); };
        },
        1e-5);
    EXPECT_EQ(seen, parameters);
  });
}

TEST(Ddp, RefusesASecondWrapperAndFreesEverything) {
  on_ranks(2, [](ProcessGroup& world) {
    {
      const DDP model(std::make_unique<Stack>(2, width), world);
      EXPECT_TRUE(fails_with([&] { sg::dist::FSDP<Stack>(model, world); }, {"already wrapped"}));
      model(input_of(0, width)).sum().backward();
    }
    world.barrier();
    EXPECT_EQ(sg::memory_stats().live_bytes, 0);
  });
}

}  // namespace
