#include <shardgrad/distributed/groups/history.h>

#include <random>

#include "support/checks.h"

namespace {

TEST(History, ForeseesAnyStepFromItsThirdRepetitionOnAndNothingNew) {
  std::mt19937 random(1);  // NOLINT(*-msc*,*-random-generator-seed): the same steps in every run
  for (const int length : {1, 2, 7, 50, 1500}) {
    std::vector<sg::detail::Signature> step(length);
    for (sg::detail::Signature& each : step) each.count = random() % 8 == 0 ? 2 : 1;
    sg::detail::History history;
    std::int64_t number = 0;
    for (int repetition = 0; repetition < 8; ++repetition) {
      int surprises = 0;
      for (sg::detail::Signature each : step) {
        each.number = ++number;
        surprises += history.add(each) ? 0 : 1;
      }
      EXPECT_TRUE(repetition < 2 || surprises == 0) << length << ", " << repetition;
    }
    step[0].count = 3;
    EXPECT_FALSE(history.add(step[0]));
  }
}

}  // namespace
