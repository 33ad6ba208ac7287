// The chief promise: the layout changes speed and memory, and nothing else.

#include "support/gpt_runs.h"

namespace {

using namespace support;
using nlohmann::json;

const Words& command() {
  static const Words words =
      small_model() + Words{"--layers", "3",  "--heads",        "6",   "--width", "24",
                            "--steps",  "10", "--dropout",      "0.2", "--batch", "4",
                            "--seed",   "3",  "--val-fraction", "0.03"};
  return words;
}

void expect_like_one_rank(const Words& start, const std::string& flags, double tolerance = 1e-4) {
  static const std::vector<json> alone = train(command());
  SCOPED_TRACE(flags);
  expect_same_run(train(start + command() + words_of(flags)), alone, tolerance);
}

class EveryStrategy : public testing::TestWithParam<std::string> {};

TEST_P(EveryStrategy, MatchesOneRankOnOneToFive) {
  for (int ranks = 1; ranks <= 5; ++ranks) {
    std::string layout = "--strategy " + GetParam() + " --ranks " + std::to_string(ranks);
    if (GetParam() == "hsdp") layout += ranks % 2 == 0 ? " --shard-size 2" : " --shard-size 1";
    for (const char* extra :
         {"", " --accumulate 2", " --recompute", " --accumulate 3 --recompute --workers 2"})
      expect_like_one_rank({}, layout + extra);
  }
}

TEST_P(EveryStrategy, RepeatsBitForBitAndTakesHalfPrecision) {
  const std::string layout = "--ranks 4 --accumulate 2 --strategy " + GetParam() +
                             (GetParam() == "hsdp" ? " --shard-size 2" : "");
  expect_same_run(train(command() + words_of(layout)), train(command() + words_of(layout)), 0);
  for (const char* precision : {" --precision bf16", " --precision fp16"})
    expect_like_one_rank({}, layout + precision, 0.03);
}

INSTANTIATE_TEST_SUITE_P(Layouts, EveryStrategy,
                         testing::Values("dp", "ddp", "zero1", "zero2", "fsdp", "hsdp"),
                         [](const auto& info) { return info.param; });

TEST(Layouts, TheSeedAndDropoutMatter) {
  const json loss = train(command())[0]["loss"];
  EXPECT_NE(train(command() + words_of("--seed 4"))[0]["loss"], loss);
  EXPECT_NE(train(command() + words_of("--dropout 0"))[0]["loss"], loss);
}

TEST(Layouts, BalancingChangesOnlyTheRounding) {
  expect_like_one_rank({}, "--ranks 2 --balance --workers 1");
}

TEST(Layouts, SplittingTheModelMatchesOneRank) {
  for (const char* flags : {"--ranks 2 --tp 2", "--ranks 3 --tp 3 --recompute",
                            "--ranks 4 --tp 2 --strategy zero1 --accumulate 2"})
    expect_like_one_rank({}, flags);
  for (const std::string schedule : {"--schedule gpipe", "--schedule 1f1b"}) {
    for (const char* flags :
         {" --ranks 2 --pp 2 --accumulate 3", " --ranks 3 --pp 3 --accumulate 5 --recompute",
          " --ranks 8 --tp 2 --pp 2 --strategy fsdp --accumulate 2",
          " --ranks 6 --pp 3 --accumulate 2", " --ranks 4 --pp 2 --strategy zero1 --accumulate 2",
          " --ranks 8 --pp 2 --strategy hsdp --shard-size 2 --recompute"})
      expect_like_one_rank({}, schedule + flags);
  }
  for (const std::string precision : {"bf16", "fp16"})
    expect_like_one_rank({}, "--ranks 8 --tp 2 --pp 2 --strategy fsdp --precision " + precision,
                         0.03);
}

void expect_processes_to_match(Words (*start)(int)) {
  for (const char* flags : {"--tp 2", "--pp 2 --accumulate 2", "--strategy zero2"})
    expect_like_one_rank(start(2), flags);
  expect_like_one_rank(start(4), "--strategy hsdp --shard-size 2");
}

TEST(Layouts, MatchUnderMpi) {
  if (!have_mpi()) GTEST_SKIP() << "this build has no MPI";
  expect_processes_to_match(mpirun);
}

TEST(Layouts, MatchUnderGloo) {
  if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo";
  expect_processes_to_match(launcher);
}

TEST(Layouts, ASplitModelLoadsAndExportsAHuggingFaceFolder) {
  const TemporaryFolder folder;
  const Words mesh = words_of("--ranks 8 --tp 2 --pp 2 --strategy fsdp --accumulate 2");
  expect_same_run(train(reference_run() + mesh + Words{"--export", folder.path()}),
                  pytorch()["steps"], pytorch()["val_loss"], 1e-4);
  expect_same_run(train(reference_run() + Words{"--init", folder.path(), "--steps", "0"}),
                  json::array(), pytorch()["val_loss"], 1e-4);
}

TEST(Layouts, TheEncoderSplitsToo) {
  const Words encoder = program("train_transformer") +
                        words_of(
                            "--device cpu --vocab 11 --length 4 --width 8 --heads 2 --layers 2 "
                            "--feed-forward 12 --steps 4 --dropout 0.2 --held-out 5");
  expect_same_run(train(encoder + words_of("--ranks 4 --tp 2 --pp 2 --accumulate 2")),
                  train(encoder), 1e-4);
}

TEST(Layouts, ImpossibleOnesAreRefusedWithTheirNumbers) {
  expect_one_error(command() + words_of("--ranks 4 --tp 4"), "4 ranks do not divide the 6 heads");
  expect_one_error(command() + words_of("--ranks 4 --pp 4"), "4 stages are more than the 3 blocks");
  expect_one_error(command() + words_of("--ranks 6 --tp 2 --pp 2"),
                   "--tp 2 times --pp 2 does not divide the 6 ranks");
  expect_one_error(command() + words_of("--ranks 3 --strategy hsdp --shard-size 2"),
                   "2 does not divide the 3 ranks");
  expect_one_error(command() + words_of("--ranks 2 --shard-size 2"), "go together");
  expect_one_error(command() + words_of("--ranks 2 --tp 2 --balance"), "--balance");
}

}  // namespace
