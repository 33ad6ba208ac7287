#include <zlib.h>

#include "support/checks.h"
#include "support/process.h"

namespace {

using namespace support;
using nlohmann::json;
using testing::HasSubstr;

std::string idx_header(const std::vector<int>& shape) {
  std::string bytes{0, 0, 8, static_cast<char>(shape.size())};
  for (const int size : shape) {
    for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(size >> shift);
  }
  return bytes;
}

void write_gzip(const std::filesystem::path& path, const std::string& contents) {
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, contents.data(), contents.size());
  gzclose(file);
}

/// Images in which one bright row gives the class away.
std::string striped_images(int count) {
  std::string bytes = idx_header({count, 28, 28});
  for (int i = 0; i < count; ++i)
    bytes += std::string(784, '\0').replace(i % 10 * 28, 28, 28, '\xFF');
  return bytes;
}

std::string labels(int count, int wrong = 0) {
  std::string bytes = idx_header({count});
  for (int i = 0; i < count; ++i) bytes += static_cast<char>((i + (i < wrong ? 1 : 0)) % 10);
  return bytes;
}

class TrainMlp : public testing::Test {
 protected:
  TrainMlp() {
    write_gzip(folder / "train-images-idx3-ubyte.gz", striped_images(205));
    write_gzip(folder / "train-labels-idx1-ubyte.gz", labels(205));
    write_file(folder / "t10k-images.idx3-ubyte", striped_images(25));
    write_file(folder / "t10k-labels-idx1-ubyte", labels(25, 5));
  }

  void expect_refused(const std::string& name, const std::string& contents,
                      const std::string& cause) {
    const std::string before = read_file(folder / name);
    write_file(folder / name, contents);
    const Outcome outcome = run(command);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, testing::AllOf(HasSubstr(name), HasSubstr(cause)));
    write_file(folder / name, before);
  }

  TemporaryFolder folder;
  Words command = program("train_mlp") + Words{"--data", folder.path()};
};

TEST_F(TrainMlp, LearnsAndCountsEachTestSampleOnceOnAnyLayout) {
  const std::vector<json> alone = train(command);
  EXPECT_EQ(alone.size(), 5 * 4 + 1);
  for (const char* strategy : {"ddp", "fsdp"}) {
    const std::vector<json> log =
        train(command + Words{"--ranks", "3", "--strategy", strategy, "--recompute"});
    EXPECT_NEAR(log.back()["test_accuracy"].get<double>(), 20.0 / 25, 1e-12);
    EXPECT_NEAR(log.back()["val_loss"].get<double>(), alone.back()["val_loss"].get<double>(), 1e-3);
  }
}

TEST_F(TrainMlp, RefusesDamagedFilesByName) {
  const std::string images = "t10k-images.idx3-ubyte";
  expect_refused(images, striped_images(25).substr(0, 9000), "truncated");
  expect_refused(images, striped_images(25) + "x", "goes on");
  expect_refused(images, "<html>", "not an IDX file");
  expect_refused(images, idx_header({1 << 30, 28, 28}), "over the limit");
  expect_refused(images, idx_header({25, 1, 1}) + std::string(25, '\0'), "784 pixels");
  expect_refused("t10k-labels-idx1-ubyte", labels(24), "expected 25 labels");
  expect_refused("t10k-labels-idx1-ubyte", labels(25).replace(9, 1, "\x0A"), "label 10");
  const std::string zipped = "train-images-idx3-ubyte.gz";
  expect_refused(zipped, read_file(folder / zipped).substr(0, 100), "end of file");
}

TEST_F(TrainMlp, TrainsOnAThousandRandomSamplesWithoutData) {
  const std::vector<json> log =
      train(program("train_mlp") + Words{"--epochs", "1", "--batch", "100"});
  EXPECT_EQ(log.size(), 10 + 1);
  EXPECT_NEAR(log[0]["loss"].get<double>(), std::log(10), 0.1);
}

TEST(TrainTransformer, LearnsToSortUnderFsdpInHalfPrecision) {
  const Words small{"--vocab",    "5",   "--length",   "4",    "--width",        "32",
                    "--heads",    "2",   "--layers",   "2",    "--feed-forward", "64",
                    "--batch",    "32",  "--lr",       "3e-3", "--steps",        "200",
                    "--held-out", "200", "--strategy", "fsdp", "--ranks",        "2"};
  for (const char* precision : {"bf16", "fp16"}) {
    const json last =
        train(program("train_transformer") + small + Words{"--precision", precision}).back();
    EXPECT_GT(last["test_accuracy"].get<double>(), 0.9) << precision;
  }
}

TEST(Bench, ReportsThePyTorchModelsParameterCounts) {
  for (const auto& [workload, parameters] :
       {std::pair("mlp", 269'322), std::pair("gpt-tiny", 834'304)}) {
    const Outcome outcome = run(program("bench") + Words{workload, "--steps", "1", "--batch", "1",
                                                         "--ranks", "2", "--strategy", "fsdp"});
    const json figures = json::parse(outcome.out);
    EXPECT_EQ(figures["parameters"], parameters);
    EXPECT_GT(figures["step_ms"], 0);
    EXPECT_GT(figures["peak_rss_mb"], 0);
  }
}

}  // namespace
