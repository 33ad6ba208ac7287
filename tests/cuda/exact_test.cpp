// --exact on cards, where NCCL only moves the terms.

#include "cuda/gpu.h"
#include "support/gpt_runs.h"

namespace {

using namespace support;

/// The simulator gives a program as many cards as it asks for.
class ExactOnGpus : public testing::Test {
 protected:
  void SetUp() override {
    const int cards = sg::cuda::device_count();
    if (cards == 0 || (cards < 4 && !sg::cuda::get_device_name(gpu).starts_with("Simulated")))
      GTEST_SKIP() << "needs 4 CUDA devices";
  }
};

Words exact_on(const std::string& flags) {
  return words_of("env CUDA_SIM_DEVICES=4") + small_model() +
         words_of(
             "--layers 2 --heads 3 --width 24 --context 8 --steps 2 "
             "--dropout 0.1 --batch 5 --val-fraction 0.01 --exact "
             "--microbatch 1 --device cuda " +
             flags);
}

TEST_F(ExactOnGpus, HaveTheSameBitsOnEveryLayout) {
  const std::vector<nlohmann::json> alone = train(exact_on(""));
  expect_same_run(alone, train(exact_on("--device cpu")), 1e-4);
  for (const char* layout : {"--ranks 3", "--ranks 4 --strategy hsdp --shard-size 2",
                             "--ranks 4 --pp 2 --strategy fsdp"}) {
    SCOPED_TRACE(layout);
    expect_same_bits(train(exact_on(layout)), alone);
  }
}

// Through the host, sums are in rank order.
TEST_F(ExactOnGpus, LeaveNoTensorParallelSumToNccl) {
  const std::string split = "--tp 3 --ranks 3 --batch 2 --precision bf16 ";
  expect_same_bits(train(exact_on(split + "--backend nccl")),
                   train(exact_on(split + "--backend threads")));
}

}  // namespace
