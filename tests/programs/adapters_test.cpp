// LoRA on conversations, and peft's folders in and out.

#include "support/family_runs.h"

namespace {

using namespace support;
using nlohmann::json;
using testing::HasSubstr;

TEST(ChatWithLora, FollowsPeftOnEveryLayout) {
  for (const char* layout :
       {"", "--accumulate 4", "--strategy dp --ranks 2", "--ranks 8", "--strategy zero1 --ranks 2",
        "--strategy fsdp --ranks 3 --recompute", "--ranks 4 --tp 4",
        "--ranks 8 --tp 2 --pp 2 --accumulate 2 --strategy fsdp"}) {
    SCOPED_TRACE(layout);
    expect_recorded_run(chat_run_with_adapter() + words_of(layout), "chat");
  }
}

TEST(ChatWithLora, HasOneResultUnderDropoutWhateverThePadding) {
  const Words command =
      chat_run_with_adapter() + words_of("--dropout 0.2 --lora-dropout 0.2 --steps 4");
  const std::vector<json> alone = train(command);
  for (const char* layout : {"--accumulate 3 --recompute", "--strategy dp --ranks 2",
                             "--ranks 8 --tp 2 --pp 2 --strategy fsdp"})
    expect_same_run(train(command + words_of(layout)), alone, 1e-4);
}

TEST(ChatWithLora, AnExportKeepsTheTemplateAndAnUnknownEndIsWarnedOf) {
  const ChangedCopy model("families/qwen2", "config.json", {{"eos_token_id", 256}});
  const TemporaryFolder folder;
  EXPECT_THAT(
      run(chat_run() + Words{"--init", model.path(), "--steps", "0", "--export", folder.path()})
          .err,
      HasSubstr("answers end in <|im_end|>"));
  EXPECT_EQ(read_file(folder / "chat_template.jinja"), read_file(model / "chat_template.jinja"));
}

TEST(ChatWithLora, SaysWhatItCutAndWhatItCannotLearnFrom) {
  EXPECT_THAT(run(chat_run() + words_of("--steps 1")).out,
              HasSubstr("20 conversations, " + transformers()["chat"]["cut"].dump() + " cut"));
  EXPECT_THAT(run(chat_run() + words_of("--steps 1 --context 26")).err,
              HasSubstr("before their answers"));
  expect_one_error(chat_run() + words_of("--context 5"), "nothing to learn");
  Words as_text = family_run("qwen2") + words_of("--steps 0");
  as_text[2] = chat_run()[2];
  EXPECT_THAT(run(as_text).err, HasSubstr("--data-format chat"));
}

TEST(Adapter, OfGpt2FollowsPeft) {
  for (const char* layout : {"", "--ranks 4 --tp 2 --strategy fsdp", "--ranks 3 --pp 3"}) {
    SCOPED_TRACE(layout);
    expect_recorded_run(
        reference_run() + words_of(layout) + Words{"--adapter", fixture("families/gpt2_adapter")},
        "gpt2_adapter");
  }
}

TEST(Adapter, AnswersAsPeft) {
  EXPECT_EQ(generated(fixture("families/qwen2"),
                      {"--adapter", fixture("families/qwen2_adapter"), "--chat"})["ids"],
            transformers()["chat"]["greedy"]);
}

TEST(Adapter, ItsExportAndTheMergedModelHaveTheTrainedLoss) {
  for (const auto& [name, base, adapter] :
       {std::tuple("chat", chat_run(), "qwen2_adapter"),
        std::tuple("gpt2_adapter", reference_run(), "gpt2_adapter")}) {
    const TemporaryFolder folder;
    const std::filesystem::path theirs = fixture("families") / adapter;
    train(base + words_of("--ranks 4 --tp 2 --strategy fsdp") +
          Words{"--adapter", theirs, "--export", folder / "merged", "--export-adapter",
                folder / "adapter"});
    const double expected = transformers()[name]["val_loss"];
    EXPECT_NEAR(validation_loss_of(base + Words{"--adapter", folder / "adapter"}), expected, 1e-4);
    EXPECT_NEAR(validation_loss_of(base + Words{"--init", folder / "merged"}), expected, 1e-4);
    EXPECT_EQ(sg::SafetensorsFile(folder / "adapter/adapter_model.safetensors").keys(),
              sg::SafetensorsFile(theirs / "adapter_model.safetensors").keys());
  }
}

TEST(Adapter, ANewOneStartsAtTheBaseModelAndItsCheckpointKeepsItsScale) {
  const TemporaryFolder folder;
  const Words command = family_run("llama") +
                        words_of("--lora-rank 2 --lora-targets q_proj v_proj") +
                        Words{"--export-adapter", folder / "adapter", "--save", folder / "run"};
  const std::vector<json> log = train(command);
  EXPECT_NEAR(log[0]["loss"].get<double>(), transformers()["llama"]["steps"][0]["loss"], 1e-5);
  EXPECT_LT(log.back()["val_loss"], transformers()["llama"]["val_loss_before"]);
  const json config = json::parse(read_file(folder / "adapter/adapter_config.json"));
  EXPECT_EQ(config["target_modules"], json::array({"q_proj", "v_proj"}));
  EXPECT_EQ(config["lora_alpha"], 4);
  EXPECT_EQ(generated(folder / "run")["ids"],
            generated(fixture("families/llama"), {"--adapter", folder / "adapter"})["ids"]);
  expect_one_error(command + Words{"--resume", folder / "run", "--lora-alpha", "9"},
                   "--lora-alpha 4, not 9");
  train(command + Words{"--save", folder / "other run", "--export", folder / "merged"});
  expect_one_error(command + Words{"--resume", folder / "run", "--init", folder / "merged"},
                   "trained on other weights");
  expect_one_error(command + Words{"--export-adapter", folder / "merged"}, "holds a model");
  expect_one_error(command + Words{"--init", folder / "merged", "--export", folder / "merged"},
                   "that the exported adapter needs");
}

TEST(Adapter, WhatIsNotImplementedIsRefusedByName) {
  for (const auto& [patch, cause] : std::map<std::string, std::string>{
           {R"({"use_dora": true})", "use_dora"},
           {R"({"bias": "all"})", "bias"},
           {R"({"modules_to_save": ["norm"]})", "modules_to_save"},
           {R"({"alpha_pattern": {"q_proj": 1}})", "alpha_pattern"},
           {R"({"init_lora_weights": "pissa"})", "pissa"},
           {R"({"peft_type": "IA3"})", "peft_type"},
           {R"({"a_variant_of_tomorrow": 1})", "a_variant_of_tomorrow"},
           {R"({"target_modules": ["lm_head", "q_proj"]})", "lm_head"},
           {R"({"target_modules": ["c_attn"]})", "names no projection"},
           {R"({"target_modules": "(q_proj"})", "regular expression"},
           {R"({"target_modules": ".*self_attn\\..*"})", "has no place"},
           {R"({"r": 4})", "adapter_config.json needs [4, 16]"}}) {
    const ChangedCopy adapter("families/qwen2_adapter", "adapter_config.json", json::parse(patch));
    expect_one_error(chat_run() + Words{"--adapter", adapter.path()}, cause);
  }
}

TEST(Adapter, FlagsThatDoNotGoTogetherAreRefused) {
  const TemporaryFolder folder;
  const Words command = family_run("qwen3");
  expect_one_error(command + words_of("--lora-rank 2 --lora-targets q_proj qproj"),
                   "no projection of a block is named qproj");
  expect_one_error(command + Words{"--export-adapter", folder.path()}, "needs --lora-rank");
  expect_one_error(command + Words{"--lora-rank", "2", "--export-adapter", folder / "new",
                                   "--export", folder / "new/"},
                   "a folder each");
  expect_one_error(command + Words{"--init", fixture("families/qwen2_adapter")}, "to --adapter");
}

}  // namespace
