// The files that train_gpt reads and replaces, and what generate makes of a checkpoint.

#include "support/gpt_runs.h"

namespace {

using namespace support;
using testing::HasSubstr;

class GptFiles : public testing::Test {
 protected:
  Words on_ids(const std::string& data, const std::string& flags) const {
    Words command = small_model() + words_of(flags) + Words{"--log", folder / "log"};
    command[2] = folder / data;
    return command;
  }
  static Outcome generate(const std::string& model, const std::string& flags = "") {
    return run(program("generate") + Words{"--init", model} +
               words_of("--device cpu --prompt The --tokens 60 --ids --seed 3 " + flags));
  }
  static std::map<std::string, std::string> files_in(const std::filesystem::path& path) {
    std::map<std::string, std::string> files;
    for (const auto& entry : std::filesystem::directory_iterator(path))
      files[entry.path().filename()] = entry.is_directory() ? "" : read_file(entry.path());
    return files;
  }

  TemporaryFolder folder;
  std::string text = read_file(fixture("gpt2/text.txt"));
  std::string model = folder / "model";
  std::string run_folder = folder / "run";
};

TEST_F(GptFiles, AnIdOutOfRangeIsRefusedBeforeTheFirstStep) {
  for (const int place : {1700, 1950}) {  // late in training, and in validation
    std::string ids(4000, '\0');
    ids[2 * place + 1] = 2;
    write_file(folder / "ids.bin", ids);
    expect_one_error(on_ids("ids.bin", "--data-format uint16 --vocab 512 --no-shuffle --ranks 2"),
                     "ids.bin has token 512");
    EXPECT_FALSE(exists(folder / "log"));
  }
}

TEST_F(GptFiles, ManySmallFilesGiveTheRunOfOne) {
  std::filesystem::create_directory(folder / "parts");
  constexpr int files = 70'000;  // more than a process can map at once
  constexpr int distinct = 100;
  const auto part = [&](int number) { return folder / "parts" / std::to_string(100'000 + number); };
  std::string whole;
  for (int i = 0; i < files; ++i) {
    const std::string letters = text.substr(i % distinct, i % distinct == 7 ? 0 : 2);
    whole += letters;
    if (i < distinct) {
      write_file(part(i), letters);
    } else {
      create_hard_link(part(i % distinct), part(i));  // quicker than writing
    }
  }
  write_file(folder / "whole", whole);
  const auto losses = [&](const std::string& data) {
    EXPECT_EQ(run(on_ids(data, "--data-format bytes --val-fraction 0.001")).status, 0);
    return read_log(folder / "log");
  };
  expect_same_run(losses("parts"), losses("whole"), 0);
}

TEST_F(GptFiles, SlipsAreWarnedOf) {
  EXPECT_THAT(run(small_model() + words_of("--steps 2 --warmup 3") + Words{"--export", model}).err,
              HasSubstr("warning: --steps 2 ends within --warmup 3"));
  EXPECT_THAT(run(small_model() + Words{"--init", model, "--export", model + "/."}).err,
              HasSubstr("warning: --export will replace the --init model"));
}

TEST_F(GptFiles, AFailedExportLeavesTheOldModel) {
  ASSERT_EQ(run(small_model() + Words{"--export", model}).status, 0);
  write_file(model + "/README.md", "mine");
  const auto before = files_in(model);
  const Words wider = small_model() + Words{"--width", "64", "--export", model};
  expect_one_error(Words{"prlimit", "--fsize=20000"} + wider, "File too large");
  EXPECT_EQ(files_in(model), before);

  ASSERT_EQ(run(wider).status, 0);
  EXPECT_THAT(files_in(model),
              testing::ElementsAre(testing::Pair("README.md", "mine"), testing::Key("config.json"),
                                   testing::Key("model.safetensors")));
}

TEST_F(GptFiles, GenerateReadsACheckpointAsItDoesTheExport) {
  const Words training = small_model() + words_of("--ranks 4 --tp 2 --strategy fsdp --lr 0.05");
  ASSERT_EQ(run(training + Words{"--stop-after", "3", "--export", model}).status, 0);
  const std::string at_three = generate(model).out;
  ASSERT_EQ(
      run(training + Words{"--save", run_folder, "--save-every", "3", "--export", model}).status,
      0);
  const std::string at_six = generate(model).out;
  ASSERT_NE(at_six, at_three);

  EXPECT_EQ(generate(run_folder).out, at_six);
  EXPECT_EQ(generate(run_folder, "--ranks 2 --tp 2").out, at_six);
  EXPECT_EQ(generate(run_folder + "/checkpoint-000001-step-3").out, at_three);
  std::filesystem::remove(run_folder + "/checkpoint-000002-step-6/shard-00001.safetensors");
  const Outcome damaged = generate(run_folder);
  EXPECT_EQ(damaged.out, at_three);
  EXPECT_THAT(damaged.err, HasSubstr("passing over a damaged checkpoint"));
}

TEST_F(GptFiles, GenerateReadsVersionOneCheckpoints) {
  const auto expected = nlohmann::json::parse(read_file(fixture("checkpoint_v1/expected.json")));
  const std::string saved = fixture("checkpoint_v1/compressed");
  const std::int64_t step = sg::dist::Checkpoint(sg::dist::Checkpoint::list(saved).at(0)).step();
  ASSERT_EQ(run(on_text() + expected["flags"].get<Words>() +
                Words{"--resume", saved, "--stop-after", std::to_string(step), "--export", model})
                .status,
            0);
  const Outcome outcome = generate(saved);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.out, generate(model).out);
}

}  // namespace
