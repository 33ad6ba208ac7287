#include "support/gpt_runs.h"

namespace {

using namespace support;
using nlohmann::json;

json plan(const std::string& flags) {
  return json::parse(run(program("shardgrad") + words_of("plan --json " + flags)).out);
}

TEST(Plan, SevenBillionParametersOnEightRanks) {
  const json plans = plan("--params 7e9 --ranks 8 --bytes-per-param 2,2,8 --memory 80e9");
  EXPECT_EQ(plans["ddp"]["state_bytes"], 84e9);
  EXPECT_EQ(plans["fsdp"]["state_bytes"], 10.5e9);
  EXPECT_EQ(plans["ddp"]["fits"], false);
  EXPECT_EQ(plans["fsdp"]["fits"], true);
}

TEST(Plan, AStepTakesTheLongerOfComputingAndSending) {
  const auto seconds = [](const std::string& link) {
    return plan("--params 1e9 --ranks 4096 --tokens 4096e3 --flops 6e12 --link-speed " +
                link)["ddp"]["step_seconds"]
        .get<double>();
  };
  EXPECT_NEAR(seconds("1e18"), 1, 1e-6);
  EXPECT_NEAR(seconds("8e7"), 100, 0.5);
}

TEST(Plan, RefusesWhatItCannotRead) {
  const Words command = program("shardgrad") + Words{"plan"};
  expect_one_error(command, "--params");
  expect_one_error(command + words_of("--params 1e9 --bytes-per-param 2,2"), "three numbers");
  expect_one_error(command + words_of("--params 1e9 --ranks 6 --shard-size 4"),
                   "4 does not divide the 6");
}

TEST(Plan, CountsTheParametersOfAModelFolder) {
  const TemporaryFolder folder;
  const auto parameters = [&](const char* config) {
    write_file(folder / "config.json", config);
    return plan("--init " + folder.path().string())["ddp"]["state_bytes"].get<double>() / 16;
  };
  // The answers are transformers' own counts for these configurations.
  EXPECT_EQ(parameters(R"({"model_type": "gpt2"})"), 124'439'808);
  EXPECT_EQ(parameters(R"({"model_type": "gpt2", "hidden_size": 64, "num_hidden_layers": 2,
      "n_head": 4, "n_inner": 100, "tie_word_embeddings": false})"),
            6'558'280);
  EXPECT_EQ(parameters(R"({"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536,
      "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
      "vocab_size": 49152, "tie_word_embeddings": true})"),
            134'515'008);
  EXPECT_EQ(parameters(R"({"model_type": "llama", "hidden_size": 64, "intermediate_size": 96,
      "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100,
      "attention_bias": true, "mlp_bias": true})"),
            83'776);
  EXPECT_EQ(parameters(R"({"model_type": "qwen2", "hidden_size": 64, "intermediate_size": 96,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
      "vocab_size": 100})"),
            74'816);
  EXPECT_EQ(parameters(R"({"model_type": "qwen3", "hidden_size": 64, "intermediate_size": 96,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
      "vocab_size": 100})"),
            99'264);

  const Words command = program("shardgrad") + Words{"plan", "--init", folder.path()};
  expect_one_error(command + words_of("--layers 3"), "give one of");
  write_file(folder / "config.json", R"({"model_type": "mixtral"})");
  expect_one_error(command, "mixtral");
  write_file(folder / "config.json", R"({"model_type": "llama", "hidden_size": "wide"})");
  expect_one_error(command, "hidden_size");
}

TEST(Plan, AnExportedFolderPlansLikeItsFlags) {
  const TemporaryFolder folder;
  train(small_model() + Words{"--steps", "0", "--export", folder.path()});
  EXPECT_EQ(plan("--ranks 2 --init " + folder.path().string()),
            plan("--ranks 2 --layers 2 --width 16 --context 8"));
}

TEST(Plan, CountsTheRoundsOfAStepOn64Ranks) {
  const std::string flags = "--layers 2 --width 96 --context 8 --batch 64 --ranks 64 ";
  const std::string hardware = "--flops 1e18 --link-speed 1e18 --link-latency 0.01";
  const json plans = plan(flags + hardware);
  for (const std::string strategy : {"ddp", "fsdp"}) {
    const TemporaryFolder folder;
    train(on_text() + words_of(flags + "--steps 3 --val-fraction 0 --sample 0") +
          Words{"--strategy", strategy, "--trace", folder / "trace"});
    std::vector<double> steps;
    double rounds = 0;
    for (const json trace = json::parse(read_file(folder / "trace"));
         const json& event : trace["traceEvents"]) {
      if (event["pid"] != 0) continue;
      if (event["name"] == "step") steps.push_back(event["ts"]);
      if (event.value("cat", "") != "communication" || event["ts"] < steps.at(1) ||
          event["ts"] >= steps.at(2))
        continue;
      // Six to agree. Then six more if it is small, and else one for each half of an all-reduce.
      const double to_each = event["args"]["bytes"].get<double>() / 63;
      const bool small = to_each <= 4096 && event["name"] != "reduce_scatter";
      rounds += 6 + (small ? 6 : event["name"] == "all_reduce" ? 2 : 1);
    }
    EXPECT_EQ(plans[strategy]["message_rounds"], rounds) << strategy;
    EXPECT_NEAR(plans[strategy]["step_seconds"], 0.01 * rounds, 1e-6) << strategy;
  }
}

class PlanAgainstARun : public testing::TestWithParam<std::string> {};

TEST_P(PlanAgainstARun, GetsStateAndTrafficWithinTwoPercentAndThePeakWithinTen) {
  const std::string& strategy = GetParam();
  for (const std::string run_flags : {"--batch 16 --context 32", "--batch 4 --context 8",
                                      "--batch 32 --context 32 --recompute --accumulate 2",
                                      "--batch 32 --context 32 --precision bf16"}) {
    SCOPED_TRACE(run_flags);
    const std::string flags = run_flags + " --layers 6 --width 64 --ranks 4" +
                              (strategy == "hsdp" ? " --shard-size 2" : "");
    const json planned = plan(flags)[strategy];
    const TemporaryFolder folder;
    const auto log =
        train(on_text() +
              words_of(flags + " --steps 2 --val-fraction 0 --sample 0 --strategy " + strategy) +
              Words{"--trace", folder / "trace"});

    double second_step = 0;
    double sent = 0;
    double state = 0;
    for (const json trace = json::parse(read_file(folder / "trace"));
         const json& event : trace["traceEvents"]) {
      if (event["pid"] != 0) continue;
      const json facts = event.value("args", json());
      if (event["name"] == "step") second_step = event["ts"];
      if (event.value("cat", "") == "communication" && event["ts"] > second_step)
        sent += facts["bytes"].get<double>();
      if (event["ph"] == "C")
        state = facts["weights"].get<double>() + facts["gradients"].get<double>() +
                facts["optimizer"].get<double>();
    }
    const double peak = std::ranges::max(log.back()["peak_bytes"].get<std::vector<double>>());
    EXPECT_NEAR(planned["state_bytes"], state, 0.02 * state);
    EXPECT_NEAR(planned["peak_bytes"], peak, 0.1 * peak);
    if (strategy == "dp") continue;  // it copies between devices, which no group counts
    EXPECT_NEAR(planned["sent_bytes"], sent, 0.02 * sent);
  }
}

INSTANTIATE_TEST_SUITE_P(Plan, PlanAgainstARun,
                         testing::Values("dp", "ddp", "zero1", "zero2", "fsdp", "hsdp"),
                         [](const auto& info) { return info.param; });

}  // namespace
