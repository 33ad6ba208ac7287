#include <fmt/core.h>

#include "support/checks.h"
#include "support/gpt_runs.h"

namespace {

using namespace support;
using nlohmann::json;
using testing::HasSubstr;

using Layout = std::tuple<const char*, int, bool, bool>;  // strategy, ranks, recompute, MPI
class MatchesPyTorch : public testing::TestWithParam<Layout> {};

TEST_P(MatchesPyTorch, ForTwelveSteps) {
  const auto [strategy, ranks, recompute, mpi] = GetParam();
  if (mpi && !have_mpi()) GTEST_SKIP() << "this build has no MPI";
  Words command = reference_run() + Words{"--strategy", strategy};
  command = mpi ? mpirun(ranks) + command : command + Words{"--ranks", std::to_string(ranks)};
  const std::vector<json> log = train(recompute ? command + Words{"--recompute"} : command);
  expect_same_run(log, pytorch()["steps"], pytorch()["val_loss"], 1e-4);
  EXPECT_EQ(log.back()["peak_bytes"].size(), ranks);
}

std::string layout_name(const testing::TestParamInfo<Layout>& info) {
  const auto [strategy, ranks, recompute, mpi] = info.param;
  return fmt::format("{}_{}_{}{}", strategy, ranks, mpi ? "mpi" : "threads",
                     recompute ? "_recompute" : "");
}

INSTANTIATE_TEST_SUITE_P(Alone, MatchesPyTorch,
                         testing::Combine(testing::Values("single"), testing::Values(1),
                                          testing::Bool(), testing::Bool()),
                         layout_name);
INSTANTIATE_TEST_SUITE_P(Together, MatchesPyTorch,
                         testing::Combine(testing::Values("ddp", "fsdp"), testing::Values(2, 3),
                                          testing::Bool(), testing::Bool()),
                         layout_name);

TEST(TrainGpt, MatchesPyTorchWithMoreRanksAndMicrobatchesThanSamples) {
  for (const char* strategy : {"ddp", "fsdp"}) {
    const auto log =
        train(reference_run() + Words{"--strategy", strategy, "--ranks", "8", "--accumulate", "2"});
    expect_same_run(log, pytorch()["steps"], pytorch()["val_loss"], 1e-4);
  }
}

TEST(TrainGpt, HalfPrecisionFollowsFloat32WithinTwoPercent) {
  for (const char* precision : {"bf16", "fp16"}) {
    for (const Words& layout : {Words{}, Words{"--strategy", "fsdp", "--ranks", "2", "--recompute"},
                                words_of("--half-residual --ranks 2 --pp 2")}) {
      const auto log = train(reference_run() + layout + Words{"--precision", precision});
      expect_same_run(log, pytorch()["steps"], pytorch()["val_loss"], 0.02);
      const double first_error = std::abs(
          log[0]["grad_norm"].get<double>() / pytorch()["steps"][0]["grad_norm"].get<double>() - 1);
      EXPECT_GT(first_error, 1e-6) << "it ran in float32";
    }
  }
}

TEST(TrainGpt, AnUntrainedExportHasTheSameBitsAndATrainedOneItsLoss) {
  const TemporaryFolder folder;
  const Words sharded{"--strategy", "fsdp", "--ranks", "3", "--export", folder / "a b"};
  const auto untrained = train(reference_run() + sharded + Words{"--steps", "0"});
  expect_same_run(untrained, json::array(), pytorch()["val_loss_before"], 1e-5);
  const sg::StateDict original = sg::load_safetensors(fixture("gpt2/model.safetensors"));
  const sg::StateDict exported = sg::load_safetensors(folder / "a b/model.safetensors");
  ASSERT_EQ(exported.size(), original.size());
  for (const auto& [name, tensor] : original)
    EXPECT_TRUE(identical(exported.at(name), tensor)) << name;

  train(reference_run() + sharded);
  expect_same_run(train(reference_run() + Words{"--init", folder / "a b", "--steps", "0"}),
                  json::array(), pytorch()["val_loss"], 1e-4);
}

TEST(TrainGpt, FsdpAndRecomputationLowerThePeak) {
  const auto peak = [](const Words& flags) {
    return train(on_text() + Words{"--layers", "16", "--width", "64", "--steps", "2"} + flags)
        .back()["peak_bytes"][0]
        .get<double>();
  };
  const Words mostly_state{"--context", "4", "--batch", "4", "--ranks", "4", "--strategy"};
  EXPECT_LT(peak(mostly_state + Words{"fsdp"}), 0.35 * peak(mostly_state + Words{"ddp"}));
  const Words mostly_activations{"--context", "64", "--batch", "16"};
  EXPECT_LT(peak(mostly_activations + Words{"--recompute"}), 0.4 * peak(mostly_activations));
}

TEST(TrainGpt, ReadsAFolderAsItsVisibleFilesInOrder) {
  const TemporaryFolder folder;
  const std::string text = read_file(fixture("gpt2/text.txt"));
  std::filesystem::create_directories(folder / "b");
  write_file(folder / "b/second.txt", text.substr(500));
  write_file(folder / "a.txt", text.substr(0, 500));
  write_file(folder / ".hidden", "not this");
  Words command = reference_run();
  command[2] = folder.path();
  expect_same_run(train(command), pytorch()["steps"], pytorch()["val_loss"], 1e-4);
}

TEST(TrainGpt, NeitherOverwritesItsDataNorTrainsOnOutputsAndImages) {
  const TemporaryFolder folder;
  std::filesystem::create_directory(folder / "texts");
  const std::string text = read_file(fixture("gpt2/text.txt"));
  write_file(folder / "linked.txt", text);
  write_file(folder / "texts/book.txt", text);
  std::filesystem::create_symlink(folder / "linked.txt", folder / "texts/link.txt");
  Words command = small_model();
  command[2] = folder / "texts/";
  for (const char* flag : {"--log", "--trace", "--save", "--export"}) {
    for (const char* name : {"texts/book.txt", "texts/new", "linked.txt"})
      expect_one_error(command + Words{flag, folder / name},
                       std::string(name) + " is training data");
  }
  EXPECT_EQ(read_file(folder / "texts/book.txt"), text);
  EXPECT_EQ(run(command + Words{"--save", folder / "texts/.run", "--log", folder / "log"}).status,
            0);

  for (const std::string& start : Words{"\x89PNG\r\n", "\x1F\x8B\x08", {'a', '\0'}}) {
    write_file(folder / "texts/other", start + text);
    expect_one_error(command, "texts/other is not text");
  }
}

TEST(TrainGpt, ShowsPlainProgressAndASample) {
  const Outcome outcome = run(small_model() + Words{"--val-fraction", "0"});
  EXPECT_THAT(outcome.out,
              testing::ContainsRegex(
                  "\nstep 6/6  loss [0-9.]+  [0-9]+ tokens/s  ETA 0:00:00  memory [0-9]+ MB\n"));
  EXPECT_THAT(outcome.out, testing::Not(HasSubstr("\033")));
  if (have_mpi()) {
    EXPECT_THAT(run(mpirun(2) + small_model()).out,
                testing::AllOf(HasSubstr("step 6/6"), testing::Not(HasSubstr("\033"))));
  }
  EXPECT_THAT(outcome.out,
              HasSubstr("per rank\n\n" + read_file(fixture("gpt2/text.txt")).substr(0, 1)));
  EXPECT_TRUE(train(small_model() + Words{"--val-fraction", "0"}).back()["val_loss"].is_null());
}

TEST(TrainGpt, BadInputGetsOneClearMessage) {
  const TemporaryFolder folder;
  write_file(folder / "empty.txt", "");
  write_file(folder / "short.txt", "too few");
  const Words ranks = program("train_gpt") + Words{"--ranks", "3", "--data"};
  expect_one_error(ranks + Words{folder / "absent.txt"}, "absent.txt: No such file");
  expect_one_error(ranks + Words{folder / "empty.txt"}, "empty.txt is empty");
  expect_one_error(ranks + Words{folder / "short.txt"}, "short.txt is too short");
  expect_one_error(on_text() + Words{"--width", "30"}, "4 heads do not divide the width 30");
  expect_one_error(on_text() + Words{"--batch", "0"}, "--batch");
  expect_one_error(on_text() + Words{"--lr", "nan"}, "--lr");
  expect_one_error(on_text() + Words{"--strategy", "single", "--ranks", "2"}, "needs one rank");
  expect_one_error(on_text() + Words{"--log", folder / "absent/log", "--ranks", "2"}, "absent/log");
  expect_one_error(on_text() + Words{"--export", folder / "short.txt/model"}, "short.txt/model");
  expect_one_error(reference_run() + Words{"--context", "20"}, "the 19 positions");
  expect_one_error(small_model() + Words{"--lr", "1e30"}, "diverged");
  if (have_mpi())
    expect_one_error(mpirun(3) + ranks + Words{folder / "empty.txt"}, "empty.txt is empty");
}

TEST(TrainGpt, RefusesAModelFolderThatDoesNotFit) {
  const TemporaryFolder folder;
  std::filesystem::copy(fixture("gpt2/model.safetensors"), folder.path());
  const auto with = [&](const char* key, const json& value) {
    json config = json::parse(read_file(fixture("gpt2/config.json")));
    config[key] = value;
    write_file(folder / "config.json", config.dump());
    return reference_run() + Words{"--init", folder.path()};
  };
  expect_one_error(with("n_embd", 16), "[259, 14], but config.json needs [259, 16]");
  expect_one_error(with("n_layer", 2), "has no place");
  expect_one_error(with("n_layer", 4), "no tensor 'transformer.h.3");
  expect_one_error(with("n_head", "two"), "n_head");
  expect_one_error(with("model_type", "mixtral"), "mixtral");
  expect_one_error(with("activation_function", "relu"), "relu");
}

}  // namespace
