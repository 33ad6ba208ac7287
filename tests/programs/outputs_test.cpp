// What a run refuses at its start, and what it still writes when something goes wrong later.

#include "support/gpt_runs.h"

namespace {

using namespace support;
using testing::HasSubstr;

class Outputs : public testing::Test {
 protected:
  /// As on a disk that fills, no file can grow beyond this.
  static Words with_files_up_to(int bytes) {
    return {"prlimit", "--fsize=" + std::to_string(bytes)};
  }
  std::int64_t saved_step() const {
    return sg::dist::Checkpoint(sg::dist::Checkpoint::list(run_folder).at(0)).step();
  }
  std::string exported_weights(const Words& command, int status) const {
    std::filesystem::remove_all(folder / "export");
    const Outcome outcome = run(command + Words{"--export", folder / "export"});
    EXPECT_EQ(outcome.status, status) << outcome.err;
    errors = outcome.err;
    return read_file(folder / "export/model.safetensors");
  }

  TemporaryFolder folder;
  std::string run_folder = folder / "run";
  Words saving{"--save", run_folder, "--resume", run_folder};
  mutable std::string errors;
};

TEST_F(Outputs, OneThatFailsDoesNotCostTheOthers) {
  const Words model = small_model() + words_of("--ranks 2 --steps 20");
  const std::string weights = exported_weights(model, 0);

  EXPECT_EQ(exported_weights(model + saving + Words{"--log", "/dev/full"}, 1), weights);
  EXPECT_THAT(errors, HasSubstr("error: cannot write /dev/full: No space left"));
  EXPECT_EQ(saved_step(), 20);

  const Words limited = with_files_up_to(static_cast<int>(weights.size()) + 1000) + model;
  EXPECT_EQ(exported_weights(limited + Words{"--trace", folder / "trace.json"}, 1), weights);
  EXPECT_THAT(errors, HasSubstr("trace.json: File too large"));

  EXPECT_EQ(exported_weights(limited + Words{"--save", folder / "other"}, 1), weights);
  EXPECT_THAT(errors, HasSubstr("error: cannot save step 20"));
}

TEST_F(Outputs, OneThatFailsEndsAnMpiJobWithoutAnAbort) {
  if (!have_mpi()) GTEST_SKIP() << "this build has no MPI";
  const Outcome outcome = run(mpirun(2) + small_model() + Words{"--log", "/dev/full"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("error: cannot write /dev/full"));
  EXPECT_THAT(outcome.err, testing::Not(HasSubstr("MPI_ABORT")));
}

TEST_F(Outputs, ALogOrTraceReplacesNoModelOrCheckpoint) {
  const std::string model = folder / "model";
  ASSERT_EQ(run(small_model() + saving + Words{"--export", model}).status, 0);
  const std::string checkpoint = sg::dist::Checkpoint::list(run_folder).at(0);
  for (const std::string& file :
       {model + "/model.safetensors", model + "/config.json", checkpoint + "/manifest.json",
        checkpoint + "/shard-00000.safetensors"}) {
    const std::string before = read_file(file);
    for (const char* flag : {"--log", "--trace"})
      expect_one_error(small_model() + Words{"--init", model, flag, file}, "would be overwritten");
    EXPECT_EQ(read_file(file), before);
  }
  expect_one_error(small_model() + Words{"--init", model, "--log", model + "/added_tokens.json"},
                   "would be overwritten");
  EXPECT_EQ(run(small_model() + Words{"--init", model, "--log", model + "/log.json"}).status, 0);
  expect_one_error(small_model() + Words{"--init", run_folder}, "--resume continues it");
}

TEST_F(Outputs, ARunThatCannotSaveStops) {
  const Outcome outcome = run(with_files_up_to(10'000) + small_model() + saving +
                              words_of("--ranks 2 --steps 1000000 --save-every 2"));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("error: cannot save step 2"));
  EXPECT_THAT(outcome.out, HasSubstr("stopped after step 4\n"));
  EXPECT_TRUE(std::filesystem::is_empty(run_folder));
}

TEST_F(Outputs, RuinedWeightsAreNotExported) {
  expect_one_error(
      small_model() + words_of("--stop-after 1 --lr 1e30") + Words{"--export", folder / "export"},
      "training has diverged");
  EXPECT_FALSE(exists(folder / "export/model.safetensors"));
}

TEST_F(Outputs, WhatCannotFitIsRefusedByItsFlag) {
  for (const char* flags : {"--layers 1000 --width 65536", "--width 1000000", "--batch 1000000000",
                            "--accumulate 1000000000"}) {
    expect_one_error(small_model() + words_of(flags), flags);
  }
}

TEST_F(Outputs, ChangedDataIsNoticedOnResuming) {
  std::string text = read_file(fixture("gpt2/text.txt"));
  Words command = small_model() + saving;
  command[2] = folder / "text.txt";
  write_file(command[2], text);
  ASSERT_EQ(run(command + words_of("--stop-after 1")).status, 0);
  EXPECT_EQ(run(command + words_of("--stop-after 2 --ranks 2 --batch 3")).err, "");
  EXPECT_THAT(run(command + words_of("--stop-after 2 --no-shuffle")).err, HasSubstr("in order"));
  text[text.size() / 2] = '~';
  write_file(command[2], text);
  const Outcome outcome = run(command);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("warning: the training data differs"));
}

TEST_F(Outputs, ATimeLimitSavesAndStops) {
  const Outcome outcome =
      run(small_model() + saving + words_of("--steps 100000000 --ranks 2 --time-limit 0.3"));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("stopped after step " + std::to_string(saved_step()) + ';'));
  expect_one_error(small_model() + words_of("--time-limit 9"), "needs --save");
}

TEST_F(Outputs, TheCheckpointCommandVerifiesAndExtracts) {
  const Words command = program("shardgrad") + Words{"checkpoint", run_folder};
  expect_one_error(command, "there is no checkpoint in");
  const Words model = small_model() + words_of("--ranks 4 --tp 2 --strategy fsdp");
  ASSERT_EQ(run(model + saving + words_of("--save-every 3")).status, 0);
  EXPECT_THAT(run(command).out, HasSubstr("step-6: ok, step 6, 4 ranks"));

  std::filesystem::resize_file(run_folder + "/checkpoint-000002-step-6/shard-00002.safetensors", 9);
  const Outcome listing = run(command);
  EXPECT_EQ(listing.status, 1);
  EXPECT_THAT(listing.out, HasSubstr("shard-00002.safetensors is truncated"));

  const std::string file = folder / "weights.safetensors";
  ASSERT_EQ(run(command + Words{"--extract", file}).status, 0);
  ASSERT_EQ(run(model + Words{"--stop-after", "3", "--export", folder / "export"}).status, 0);
  const sg::StateDict exported = sg::load_safetensors(folder / "export/model.safetensors");
  const sg::StateDict extracted = sg::load_safetensors(file);
  const auto sum_of = [](const sg::StateDict& weights) {
    double sum = 0;
    for (const auto& [name, value] : weights) {
      if (!name.starts_with("head") && !name.starts_with("lm_head"))
        sum += sg::abs(value.to(sg::float64)).sum().item();
    }
    return sum;
  };
  EXPECT_NEAR(sum_of(extracted), sum_of(exported), 1e-9);
}

TEST(HalfPrecision, IdleRanksSkipNoStepThatOneRankTakes) {
  const Words model = small_model() + words_of("--precision fp16 --batch 1 --steps 12");
  const auto skipped = [](const Words& command) {
    std::vector<bool> steps;
    for (const nlohmann::json& line : train(command)) steps.push_back(line.contains("skipped"));
    return steps;
  };
  const std::vector<bool> on_one_rank = skipped(model);
  for (const char* strategy : {"ddp", "zero2", "fsdp"})
    EXPECT_EQ(skipped(model + Words{"--ranks", "5", "--strategy", strategy}), on_one_rank)
        << strategy;
}

TEST(Soak, AFewFaultsLoseNothing) {
  const std::filesystem::path programs =
      std::filesystem::path(program("train_gpt")[0]).parent_path();
  const Outcome outcome =
      run({fixture("../../tools/soak"), "--faults", "12", "--programs", programs});
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("12 faults"));
}

}  // namespace
