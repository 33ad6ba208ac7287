// Llama, Qwen, LoRA, Muon and generation on a GPU, against transformers and peft.

#include "cuda/gpu.h"
#include "support/family_runs.h"

namespace {

using namespace support;
using Gpu = WithCards<1>;
using TwoGpus = WithCards<2>;

const Words on_gpu = words_of("--device cuda --sample 0");

TEST_F(Gpu, LlamaTrainsAsInTransformers) {
  expect_recorded_run(family_run("llama") + on_gpu, "llama");
}

TEST_F(Gpu, QwenTrainsAsInTransformersInBfloat16) {
  expect_recorded_run(family_run("qwen2") + on_gpu + words_of("--precision bf16"), "qwen2", 0.03);
}

TEST_F(Gpu, GeneratesAsTransformers) {
  const std::vector<int> expected = transformers()["qwen3"]["greedy"];
  EXPECT_EQ(generated(fixture("families/qwen3"), words_of("--device cuda --tokens 12"))["ids"],
            std::vector(expected.begin(), expected.begin() + 12));
}

TEST_F(TwoGpus, LoraOnConversationsFollowsPeftAndExports) {
  const TemporaryFolder folder;
  expect_recorded_run(chat_run_with_adapter() + on_gpu + words_of("--ranks 2 --strategy fsdp") +
                          Words{"--export", folder.path()},
                      "chat");
  EXPECT_NEAR(validation_loss_of(chat_run() + Words{"--init", folder.path()}),
              transformers()["chat"]["val_loss"].get<double>(), 1e-4);
}

TEST_F(TwoGpus, MuonUnderTensorParallelismMatchesTheCpu) {
  const Words command = family_run("qwen3") + words_of("--optimizer muon --steps 4");
  expect_same_run(train(command + on_gpu + words_of("--ranks 2 --tp 2")), train(command), 1e-4);
}

}  // namespace
