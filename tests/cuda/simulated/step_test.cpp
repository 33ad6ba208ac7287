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
