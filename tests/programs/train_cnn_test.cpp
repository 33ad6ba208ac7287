#include "support/checks.h"
#include "support/process.h"

namespace {

using namespace support;
using nlohmann::json;
using testing::HasSubstr;

/// Four steps on 1,000 random images. The last has a single image, so other ranks hold fillers.
Words train_cnn(const std::string& flags = "") {
  return program("train_cnn") + words_of("--device cpu --epochs 1 --batch 333 --lr 1e-4 " + flags);
}

void expect_same_losses(const std::vector<json>& actual, const std::vector<json>& expected) {
  ASSERT_EQ(actual.size(), 4 + 1);
  for (std::size_t line = 0; line < actual.size(); ++line) {
    const char* key = line < 4 ? "loss" : "val_loss";
    EXPECT_NEAR(actual[line][key].get<double>(), expected[line][key].get<double>(), 1e-3) << line;
  }
}

TEST(TrainCnn, IsOneRanksRunOnSeveralAndAfterResuming) {
  const std::vector<json> alone = train(train_cnn());
  expect_same_losses(train(train_cnn("--ranks 2")), alone);
  expect_same_losses(train(train_cnn("--ranks 3 --strategy fsdp --recompute")), alone);

  const TemporaryFolder folder;
  train(train_cnn("--ranks 3 --strategy fsdp --stop-after 2 --save") + Words{folder.path()});
  const json resumed = train(train_cnn("--ranks 2 --resume") + Words{folder.path()}).back();
  EXPECT_NEAR(resumed["val_loss"].get<double>(), alone.back()["val_loss"].get<double>(), 1e-4);
}

TEST(TrainCnn, SaysWhereBatchNormCannotSeeTheWholeBatch) {
  const Outcome accumulated = run(train_cnn("--accumulate 2"));
  EXPECT_EQ(accumulated.status, 0);
  EXPECT_THAT(accumulated.err, testing::AllOf(HasSubstr("warning"), HasSubstr("BatchNorm")));
  const Outcome replicated = run(train_cnn("--strategy dp --ranks 2"));
  EXPECT_EQ(replicated.status, 1);
  EXPECT_THAT(replicated.err, HasSubstr("BatchNorm"));
  expect_same_losses(train(train_cnn("--norm group --strategy dp --ranks 2 --accumulate 2")),
                     train(train_cnn("--norm group")));
}

}  // namespace
