// --exact in the trainers: every logged number and the weights have the same bits on any layout.

#include "support/family_runs.h"

namespace {

using namespace support;
using nlohmann::json;

/// 7 samples make three microbatches of 2 and a short one.
Words exact_run(const std::string& flags = "") {
  return small_model() +
         words_of(
             "--layers 3 --heads 6 --width 24 --steps 6 --dropout 0.2 --batch 7 --clip 0.5 "
             "--eval-every 4 --val-fraction 0.03 --exact --microbatch 2 " +
             flags);
}

class ExactGpt : public testing::TestWithParam<std::string> {};

TEST_P(ExactGpt, HasTheSameBitsOnEveryLayout) {
  const std::vector<json> alone = train(exact_run(GetParam()));
  for (const char* layout :
       {" --ranks 3 --threads 2 --bucket-mb 0.001", " --ranks 5 --strategy fsdp --recompute",
        " --ranks 2 --strategy zero1 --workers 2", " --ranks 3 --strategy zero2",
        " --ranks 6 --strategy hsdp --shard-size 2", " --ranks 3 --pp 3",
        " --ranks 6 --pp 2 --schedule gpipe --strategy fsdp --recompute"}) {
    SCOPED_TRACE(layout);
    expect_same_bits(train(exact_run(GetParam() + layout)), alone);
  }
}

INSTANTIATE_TEST_SUITE_P(Runs, ExactGpt,
                         testing::Values("", "--precision bf16", "--precision fp16",
                                         "--arch llama --optimizer muon --precision bf16"),
                         [](const auto& info) { return std::to_string(info.index); });

TEST(ExactRuns, FollowPyTorch) {
  expect_same_run(train(reference_run() + words_of("--exact --microbatch 3 --ranks 2")),
                  pytorch()["steps"], pytorch()["val_loss"], 1e-4);
}

TEST(ExactRuns, HoldForOneTensorParallelDegree) {
  expect_same_bits(train(exact_run("--tp 2 --ranks 8 --pp 2 --strategy fsdp")),
                   train(exact_run("--tp 2 --ranks 2")));
}

TEST(ExactRuns, HoldForPaddedConversationsAndAdapters) {
  const Words command = chat_run_with_adapter() + words_of("--exact --microbatch 3 --dropout 0.1");
  expect_same_bits(train(command + words_of("--ranks 4 --pp 2 --strategy fsdp")), train(command));
}

TEST(ExactRuns, HoldBetweenProcesses) {
  if (!have_mpi() || !have_gloo()) GTEST_SKIP() << "this build lacks MPI or Gloo";
  const std::vector<json> alone = train(exact_run());
  expect_same_bits(train(mpirun(3) + exact_run("--strategy fsdp")), alone);
  expect_same_bits(train(launcher(4) + exact_run("--pp 2")), alone);
}

TEST(ExactRuns, ResumeOnOtherLayoutsWithoutAWarning) {
  const TemporaryFolder folder;
  const Words saving{"--save", folder / "run", "--resume", folder / "run", "--log", folder / "log"};
  for (const char* leg :
       {"--stop-after 1 --ranks 3 --strategy fsdp", "--stop-after 4 --ranks 2 --pp 2",
        "--ranks 4 --strategy hsdp --shard-size 2"}) {
    const Outcome outcome = run(exact_run(leg) + saving);
    EXPECT_EQ(outcome.status, 0);
    EXPECT_THAT(outcome.err, testing::Not(testing::HasSubstr("exact")));
  }
  expect_same_bits(read_log(folder / "log"), train(exact_run()));
}

TEST(ExactRuns, SayOnResumingWhichConditionDiffers) {
  const TemporaryFolder folder;
  train(exact_run("--stop-after 2") + Words{"--save", folder / "exact"});
  Words plain = exact_run();
  plain.resize(plain.size() - 3);
  train(plain + Words{"--stop-after", "2", "--save", folder / "plain"});
  const auto warnings = [&](const Words& command, const std::string& from) {
    return run(command + Words{"--resume", folder / from}).err;
  };
  using testing::HasSubstr;
  EXPECT_THAT(warnings(exact_run("--ranks 2 --tp 2"), "exact"),
              HasSubstr("--tp is 1 and this run's is 2"));
  EXPECT_THAT(warnings(exact_run("--microbatch 3"), "exact"),
              HasSubstr("--microbatch is 2 and this run's is 3"));
  EXPECT_THAT(warnings(plain, "exact"), HasSubstr("goes on without it"));
  EXPECT_THAT(warnings(exact_run(), "plain"), HasSubstr("made without --exact"));
  if (sg::cpu_capability() != "baseline") {
    EXPECT_THAT(warnings(Words{"env", "DNNL_MAX_CPU_ISA=SSE41"} + exact_run(), "exact"),
                HasSubstr("this run's is cpu with baseline"));
  }
  Words rebuilt = exact_run();
  std::filesystem::copy_file(rebuilt[0], folder / "other");
  rebuilt[0] = folder / "other";
  write_file(rebuilt[0], read_file(rebuilt[0]) + "another build");
  EXPECT_THAT(warnings(rebuilt, "exact"), HasSubstr("the checkpoint's build is"));
}

TEST(ExactRuns, RefuseWhatWouldBreakThem) {
  expect_one_error(exact_run("--ranks 2 --balance"), "--exact cannot be combined with --balance");
  expect_one_error(exact_run("--ranks 2 --strategy dp"), "with --strategy dp");
  expect_one_error(small_model() + Words{"--exact"}, "--exact needs --microbatch");
  expect_one_error(small_model() + words_of("--microbatch 2"), "--microbatch needs --exact");
}

}  // namespace
