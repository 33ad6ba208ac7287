// --cp, --sequence-parallel and selective recomputation in the trainers, and their memory.

#include "support/family_runs.h"

namespace {

using namespace support;
using nlohmann::json;

Words odd_run(const std::string& flags) {
  return small_model() +
         words_of(
             "--layers 2 --heads 4 --width 16 --context 11 --steps 4 --dropout 0.2 --batch 3 "
             "--val-fraction 0.03 " +
             flags);
}

class LongContext : public testing::TestWithParam<std::string> {};

TEST_P(LongContext, MatchesOneRank) {
  const std::vector<json> alone = train(odd_run(GetParam()));
  for (const char* layout :
       {" --ranks 4 --cp 4", " --ranks 7 --cp 7 --strategy zero1 --accumulate 2",
        " --ranks 4 --cp 2 --recompute", " --ranks 4 --tp 4 --sequence-parallel",
        " --ranks 4 --cp 2 --strategy hsdp --shard-size 2 --recompute --recompute-policy selective",
        " --ranks 8 --cp 2 --tp 2 --pp 2 --sequence-parallel --strategy fsdp --accumulate 2",
        " --ranks 4 --cp 2 --tp 2 --sequence-parallel --recompute --recompute-policy selective"}) {
    SCOPED_TRACE(layout);
    expect_same_run(train(odd_run(GetParam() + layout)), alone, 1e-4);
  }
  for (const std::string precision : {" --precision bf16", " --precision fp16"}) {
    const std::string layout = " --ranks 4 --cp 2 --tp 2 --sequence-parallel --strategy fsdp";
    expect_same_run(train(odd_run(GetParam() + layout + precision)), alone, 0.03);
  }
}

INSTANTIATE_TEST_SUITE_P(Runs, LongContext,
                         testing::Values("", "--arch llama --kv-heads 2 --optimizer muon"),
                         [](const auto& info) { return std::to_string(info.index); });

TEST(LongContexts, FollowTransformers) {
  const Words layout = words_of("--ranks 6 --cp 3 --tp 2 --sequence-parallel --strategy fsdp");
  expect_recorded_run(family_run("qwen3") + layout, "qwen3");
  EXPECT_EQ(generated(fixture("families/qwen3"), layout)["ids"], transformers()["qwen3"]["greedy"]);
}

TEST(LongContexts, TakePaddedConversationsAndAdapters) {
  const Words command =
      chat_run_with_adapter() + words_of("--dropout 0.1 --lora-dropout 0.1 --steps 3");
  expect_same_run(train(command + words_of("--ranks 8 --cp 2 --tp 2 --sequence-parallel")),
                  train(command), 1e-4);
}

TEST(LongContexts, ResumeOnAnotherLayout) {
  const TemporaryFolder folder;
  const Words saving{"--save", folder / "run", "--resume", folder / "run", "--log", folder / "log"};
  for (const char* leg : {"--stop-after 1 --ranks 4 --cp 2 --strategy fsdp",
                          "--stop-after 2 --ranks 6 --cp 3 --tp 2 --sequence-parallel", ""})
    EXPECT_EQ(run(odd_run(leg) + saving).status, 0);
  expect_same_run(read_log(folder / "log"), train(odd_run("")), 1e-4);
}

TEST(LongContexts, AreExactForOneDegree) {
  const std::string exact = "--exact --microbatch 1 --cp 2 --precision bf16 ";
  const std::vector<json> first = train(odd_run(exact + "--ranks 2"));
  for (const char* layout :
       {"--ranks 6 --strategy fsdp --recompute --recompute-policy selective", "--ranks 4 --pp 2"})
    expect_same_bits(train(odd_run(exact + layout)), first);

  const TemporaryFolder folder;
  train(odd_run(exact + "--ranks 2 --stop-after 1") + Words{"--save", folder / "run"});
  EXPECT_THAT(run(odd_run(exact + "--cp 1") + Words{"--resume", folder / "run"}).err,
              testing::HasSubstr("--cp is 2 and this run's is 1"));
}

TEST(LongContexts, RunBetweenProcesses) {
  if (!have_mpi() || !have_gloo()) GTEST_SKIP() << "this build lacks MPI or Gloo";
  const std::vector<json> alone = train(odd_run(""));
  expect_same_run(train(mpirun(3) + odd_run("--cp 3")), alone, 1e-4);
  expect_same_run(train(launcher(4) + odd_run("--cp 2 --tp 2 --sequence-parallel")), alone, 1e-4);
}

TEST(LongContexts, RefuseWhatCannotWork) {
  expect_one_error(odd_run("--ranks 4 --cp 3"), "--cp 3 does not divide the 4 ranks");
  expect_one_error(odd_run("--sequence-parallel"), "--sequence-parallel needs --tp");
  expect_one_error(odd_run("--ranks 2 --cp 2 --strategy dp"), "--cp cannot be combined");
  expect_one_error(odd_run("--ranks 4 --cp 2 --balance"), "--balance cannot be combined with --cp");
  expect_one_error(odd_run("--recompute-policy selective"), "needs --recompute");
  expect_one_error(program("train_mlp") + words_of("--device cpu --ranks 2 --cp 2"),
                   "no plan for --cp");
}

const std::string long_model = "--layers 4 --width 32 --context 512 --batch 1 --device cpu ";

double peak_of(const std::string& flags) {
  const json last =
      train(on_text() + words_of("--steps 2 --val-fraction 0 --sample 0 " + flags)).back();
  return std::ranges::max(last["peak_bytes"].get<std::vector<double>>());
}

json planned(const std::string& flags) {
  return json::parse(run(program("shardgrad") + words_of("plan --json " + flags)).out);
}

TEST(LongContexts, TakeLessMemoryAndThePlannerKnowsHowMuch) {
  std::map<std::string, double> peaks;
  const std::string tp = "--ranks 4 --tp 4";
  const std::string selective = "--recompute --recompute-policy selective";
  for (const std::string arch : {"gpt2", "llama"}) {
    for (const std::string& layout : std::vector<std::string>{
             "", "--ranks 4 --cp 4", tp, tp + " --sequence-parallel", selective, "--recompute",
             "--vocab 8000 --context 1024 --batch 3 --layers 1"}) {
      const std::string flags = long_model + "--arch " + arch + " " + layout;
      SCOPED_TRACE(flags);
      const double peak = peaks[layout] = peak_of(flags);
      EXPECT_NEAR(planned(flags)["single"]["peak_bytes"], peak, 0.1 * peak);
    }
    EXPECT_LT(peaks["--ranks 4 --cp 4"], 0.4 * peaks[""]);
    EXPECT_LT(peaks[tp + " --sequence-parallel"], 0.8 * peaks[tp]);
    EXPECT_LT(peaks[selective], peaks[""]);
    EXPECT_LT(peaks["--recompute"], peaks[selective]);
  }
}

TEST(LongContexts, ThePlannersChoiceFitsOrItSaysThatNoneDoes) {
  const std::string model = long_model + "--arch llama --ranks 4 ";
  const double plain = planned(model)["ddp"]["peak_bytes"];
  for (const double memory : {2 * plain, 0.4 * plain, 0.2 * plain}) {
    const json best = planned(model + "--memory " + std::to_string(memory))["best"];
    ASSERT_EQ(best["fits"], true) << memory;
    EXPECT_LE(peak_of(model + best["flags"].get<std::string>()), memory) << best["flags"];
  }
  const std::string roomy = "--layers 4 --batch 64 --ranks 4 --memory 1e12";
  EXPECT_THAT(planned(roomy)["best"]["flags"].get<std::string>(),
              testing::Not(testing::ContainsRegex("--tp|--cp|--recompute|--offload")));
  EXPECT_THAT(run(program("shardgrad") + words_of("plan --memory 1e4 " + model)).out,
              testing::HasSubstr("No layout fits"));
  const auto state = [](const std::string& flags) {
    return planned("--params 1e9 " + flags)["single"]["state_bytes"];
  };
  EXPECT_EQ(state("--offload"), 8e9);
}

}  // namespace
