// What only the simulator can show: counts of calls, and a link that fails.

#include <iostream>

#include "cuda/gpu.h"
#include "cuda_sim/control.h"
#include "models/gpt.h"

namespace {

using namespace support;
using sg::dist::ProcessGroup;

/// Two steps with all that a step can have, from a batch on the host. Returns the second's calls.
cuda_sim::Counters count_a_step(int ranks, std::int64_t layers, sg::DType precision,
                                const auto& wrap) {
  cuda_sim::Counters counted;
  on_ranks(ranks, [&](ProcessGroup& world) {
    const sg::Device device = sg::cuda::device(world.rank());
    const auto plain = sg::nn::make<samples::Gpt>(samples::DecoderConfig{
        .vocab = 16, .positions = 8, .layers = layers, .heads = 2, .width = 16});
    plain->to(device);
    const auto model = wrap(plain, world);
    sg::optim::AdamW optimizer(model.parameters());
    sg::optim::GradScaler scaler({.init_scale = 8, .enabled = precision == sg::float16});
    for (int step = 0; step < 2; ++step) {
      sg::cuda::synchronize(device);
      world.barrier();
      if (world.rank() == 0) cuda_sim::reset_counters();
      world.barrier();
      const sg::Tensor ids = sg::randint(0, 16, {2, 8}).to(device);
      optimizer.zero_grad();
      const sg::Autocast autocast(precision);
      scaler.scale(model(ids, ids)).backward();
      scaler.unscale_(optimizer);
      sg::optim::clip_grad_norm_(model.parameters(), 1);
      scaler.step(optimizer);
      scaler.update();
    }
    world.barrier();
    if (world.rank() == 0) counted = cuda_sim::counters();
    world.barrier();
  });
  return counted;
}

const auto alone = [](const auto& model, const ProcessGroup& /*world*/) {
  return sg::dist::Parallel(model);
};

TEST(Step, NeverWaitsForTheCard) {
  const auto ddp = [](const auto& model, const ProcessGroup& world) {
    return sg::dist::DDP(model, world);
  };
  const auto fsdp = [](const auto& model, const ProcessGroup& world) {
    return sg::dist::FSDP(model, world, {.mixed_precision = {.param_dtype = sg::float16}});
  };
  for (const cuda_sim::Counters& step :
       {count_a_step(1, 2, sg::float16, alone), count_a_step(2, 2, sg::float16, ddp),
        count_a_step(2, 2, sg::float16, fsdp)}) {
    EXPECT_GT(step.kernel_launches, 0);
    EXPECT_EQ(step.host_synchronizations, 0);
    EXPECT_EQ(step.bytes_to_host, 0);
    EXPECT_EQ(step.heuristic_queries, 0);
  }
}

TEST(Step, LaunchesLittlePerBlock) {
  const cuda_sim::Counters one = count_a_step(1, 1, sg::bfloat16, alone);
  const cuda_sim::Counters two = count_a_step(1, 2, sg::bfloat16, alone);
  const std::int64_t per_block = two.kernel_launches - one.kernel_launches;
  std::cout << "kernels per block: " << per_block
            << ", and besides: " << one.kernel_launches - per_block << '\n';
  EXPECT_EQ(two.matmuls - one.matmuls, 4 * 3);
  EXPECT_LE(per_block, 15);  // with no cast of a weight or a bias among them
}

TEST(Step, TakesThreeProductsForEachChunkOfTheLogits) {
  const sg::Tensor x = sg::ones({16, 4}, {.device = gpu, .requires_grad = true});
  const sg::Tensor weight = sg::ones({5, 4}, {.device = gpu, .requires_grad = true});
  const sg::Tensor targets = sg::zeros({16}, {.dtype = sg::int64, .device = gpu});
  cuda_sim::reset_counters();
  (3 * sg::linear_cross_entropy(x, weight, targets, {}, {.chunk_size = 8})).backward();
  EXPECT_EQ(cuda_sim::counters().matmuls, 2 * 3);
  EXPECT_EQ(cuda_sim::counters().host_synchronizations, 0);
}

TEST(Step, OffloadsEachGradientOnceAndDuringBackward) {
  for (const bool is_sharded : {false, true}) {
    on_ranks(1, [&](ProcessGroup& world) {
      const auto plain = make_stack(3, 8);
      plain->to(gpu);
      const sg::dist::Parallel<Stack> model =
          is_sharded ? sg::dist::FSDP(plain, world) : sg::dist::Parallel<Stack>(plain);
      sg::optim::AdamW optimizer(model.parameters());
      optimizer.offload(&*model);
      const sg::Tensor x = input_of(0, 8).to(gpu).requires_grad_();
      std::int64_t before_the_end = 0;
      x.register_hook([&](const sg::Tensor& /*grad*/) {
        before_the_end = cuda_sim::counters().bytes_to_host;
        return sg::Tensor();
      });
      for (int step = 0; step < 2; ++step) {
        optimizer.zero_grad();
        cuda_sim::reset_counters();
        for (const bool accumulates : {true, false}) {
          const auto scope = model.no_sync(accumulates);
          model(x).sum().backward();
        }
        sg::optim::clip_grad_norm_(model.parameters(), 0.1);
        optimizer.step();
      }
      constexpr std::int64_t block = 4 * 8 * 9;
      EXPECT_GE(before_the_end, 2 * block);
      EXPECT_EQ(cuda_sim::counters().bytes_to_host,
                3 * block + 4 * 8 + 8);  // and clipping's factor
    });
  }
}

void reduce_and_read(ProcessGroup& world) {
  const sg::Tensor value = sg::ones({1}, {.device = sg::cuda::device(world.rank())});
  world.all_reduce(value);
  ADD_FAILURE() << "rank " << world.rank() << " read " << value.item()
                << " from a collective that did not finish";
}

TEST(NcclWatchdog, EndsACollectiveThatHangs) {
  cuda_sim::hang_next_collective(1);
  EXPECT_TRUE(fails_with([] { on_ranks(2, reduce_and_read, 2); },
                         {"NCCL", "all_reduce", "did not finish within 2 s"}));
  cuda_sim::take_fault();
}

TEST(NcclWatchdog, ReportsAnAsynchronousError) {
  cuda_sim::fail_next_collective(1);
  EXPECT_TRUE(fails_with([] { on_ranks(2, reduce_and_read, 3); }, {"NCCL", "failed", "(rank 1)"}));
  cuda_sim::take_fault();
}

}  // namespace
