// What depends on the kind of card, or on which cards a process has opened.

#include "cuda/gpu.h"
#include "cuda_sim/control.h"
#include "support/gpt_runs.h"

namespace {

using namespace support;

const Words t4{"env", "CUDA_SIM_CAPABILITY=75"};

void expect_to_pass(const Words& command) {
  const Outcome outcome = run(command);
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
}

TEST(Cards, DISABLED_InAFreshProcess) {
  for (const int index : {0, 1}) {
    EXPECT_EQ(sg::cuda::get_device_name(sg::cuda::device(index)), "Simulated H100");
    EXPECT_EQ(sg::cuda::get_device_memory(sg::cuda::device(index)), std::int64_t{4} << 30);
  }
  EXPECT_EQ(cuda_sim::counters().opened_devices, 0);
  EXPECT_EQ(sg::ones({3}, {.device = sg::cuda::device(1)}).sum().item(), 3);
  EXPECT_EQ(cuda_sim::counters().opened_devices, 0b10);
}

TEST(Cards, AreDescribedWithoutOpeningThem) {
  expect_to_pass(these_tests("Cards.DISABLED_InAFreshProcess"));
}

TEST(T4, DISABLED_Ops) {
  const sg::Tensor x = sg::sin(sg::arange(2 * 4 * 8)).view({1, 2, 4, 8});
  const sg::Tensor half = x.to(gpu).to(sg::float16);
  EXPECT_TRUE(close(sg::scaled_dot_product_attention(half, half, half),
                    sg::scaled_dot_product_attention(x, x, x), 1e-2));
  EXPECT_THAT(sg::last_attention_choice().reason, testing::HasSubstr("Simulated T4 lacks"));

  // Weights that were saved in bfloat16 must still load.
  const sg::Tensor saved = x.to(sg::bfloat16);
  EXPECT_TRUE(close(saved.to(gpu).to(sg::float32), saved, 0));
  const sg::Tensor there = x.to(gpu);
  const sg::Autocast lowered(sg::bfloat16);
  EXPECT_TRUE(fails_with([&] { sg::matmul(there, there.transpose(2, 3)); },
                         {"Simulated T4", "bfloat16", "float16"}));
  EXPECT_TRUE(fails_with([&] { sg::conv2d(there, there); }, {"Simulated T4", "bfloat16"}));
}

TEST(T4, UsesOurAttentionAndRefusesBfloat16Products) {
  expect_to_pass(t4 + these_tests("T4.DISABLED_Ops"));
  expect_one_error(t4 + small_model() + words_of("--device cuda --precision bf16"),
                   "--precision fp16");
}

TEST(T4, MatchesPyTorchInFloat16) {
  expect_same_run(train(t4 + reference_run() + words_of("--device cuda --precision fp16")),
                  pytorch()["steps"], pytorch()["val_loss"], 0.02);
}

TEST(Cards, OlderThanAT4AreRefusedByName) {
  expect_one_error(
      words_of("env CUDA_SIM_CAPABILITY=70") + small_model() + words_of("--device cuda"),
      "7.5 is the least");
}

}  // namespace
