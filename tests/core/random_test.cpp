#include "shardgrad/core/random.h"

#include <set>

#include "shardgrad/core/rank.h"
#include "support/checks.h"

namespace {

using sg::detail::BatchPosition;
using sg::detail::Generator;
using sg::detail::Scoped;
using support::identical;

Scoped<sg::detail::RankIdentity> as_rank(int rank) { return {sg::detail::this_rank(), {rank, 4}}; }

TEST(Philox, GivesThePublishedAnswerForZeroKeyAndCounter) {
  EXPECT_THAT(sg::detail::philox(0, 0).word,
              testing::ElementsAre(0x6627E8D5U, 0xE169C58DU, 0xBC57AC4CU, 0x9B00DBD8U));
}

TEST(Philox, UsesEveryBitOfKeyAndCounter) {
  std::set<std::uint64_t> results{sg::detail::derive_key(0, 0)};
  for (int bit = 0; bit < 64; ++bit) {
    results.insert(sg::detail::derive_key(std::uint64_t{1} << bit, 0));
    results.insert(sg::detail::derive_key(0, std::uint64_t{1} << bit));
  }
  EXPECT_EQ(results.size(), 129U);
}

TEST(Philox, UnitIntervalHasZeroButNotOne) {
  EXPECT_EQ(sg::detail::unit_interval(0), 0);
  EXPECT_EQ(sg::detail::unit_interval(0xFFFFFFFFU), 1 - 0x1p-24F);
}

TEST(Generator, ASeedReplaysItsNumbers) {
  sg::manual_seed(7);
  const sg::Tensor first = sg::rand({16});
  EXPECT_FALSE(identical(sg::rand({16}), first));
  sg::manual_seed(7);
  EXPECT_TRUE(identical(sg::rand({16}), first));
  sg::manual_seed(8);
  EXPECT_FALSE(identical(sg::rand({16}), first));
}

TEST(Generator, OutsideABatchRanksShareOnlyTheirParameters) {
  std::set<std::uint64_t> draws;
  std::set<std::uint64_t> parameters;
  for (int rank = 0; rank < 4; ++rank) {
    const auto identity = as_rank(rank);
    Generator generator{.counters = {.seed = 1}};
    for (int i = 0; i <= rank; ++i) draws.insert(generator.draw({4}).key);
    parameters.insert(generator.draw_for_parameter().key);
  }
  EXPECT_EQ(draws.size(), 10U);
  EXPECT_EQ(parameters.size(), 1U);
}

/// One row of numbers per sample, from every kind of draw. No row is a whole Philox block.
sg::Tensor draws_at(int rank, BatchPosition position) {
  const auto identity = as_rank(rank);
  const Scoped fresh(Generator::current(), Generator{.counters = {.seed = 5}});
  Generator::current().enter_batch(position);
  const std::int64_t n = position.samples;
  return sg::cat(
      {sg::rand({n, 7}), sg::randn({n, 5}), sg::dropout(sg::ones({n * 3, 3})).view({n, 9}),
       sg::randint(0, 1000, {n, 3}).to(sg::float32)},
      1);
}

TEST(Generator, DrawsDoNotDependOnHowABatchIsSplit) {
  const sg::Tensor whole = draws_at(0, {3, 0, 7});
  const sg::Tensor pieces =
      sg::cat({draws_at(0, {3, 0, 1}), draws_at(1, {3, 1, 4}), draws_at(2, {3, 5, 2})});
  EXPECT_TRUE(identical(pieces, whole));
  EXPECT_FALSE(identical(whole[0], whole[1]));
  EXPECT_FALSE(identical(draws_at(0, {4, 0, 7}), whole));
}

TEST(Generator, InABatchAModulesDrawsDoNotDependOnOtherModules) {
  const auto second_draw = [](const char* path, int draws_elsewhere) {
    Generator generator;
    generator.enter_batch(BatchPosition{});
    for (int i = 0; i < draws_elsewhere; ++i) generator.draw({4});
    generator.module = sg::detail::key_of(path);
    const std::uint64_t first = generator.draw({4}).key;
    const std::uint64_t second = generator.draw({4}).key;
    EXPECT_NE(first, second);
    return second;
  };
  EXPECT_EQ(second_draw("blocks.12", 0), second_draw("blocks.12", 3));
  EXPECT_NE(second_draw("blocks.12", 0), second_draw("blocks.21", 0));
}

}  // namespace
