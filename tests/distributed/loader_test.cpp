#include "distributed/models.h"

namespace {

using namespace support;
using sg::dist::DataLoader;
using sg::dist::ProcessGroup;
using Indices = std::vector<std::int64_t>;

sg::dist::Dataset numbers(std::int64_t count) {
  return {sg::arange(count), sg::arange(count) * 10};
}

Indices one_pass(DataLoader& loader) {
  Indices seen;
  for (auto [inputs, targets, weight] : loader) {
    EXPECT_TRUE(identical(targets, inputs * 10));
    for (const std::int64_t index : inputs.to_vector<std::int64_t>()) seen.push_back(index);
  }
  return seen;
}

TEST(DataLoader, EachEpochIsANewPermutationAndCanBeReplayed) {
  on_ranks(1, [](ProcessGroup& world) {
    for (const std::int64_t size : {15, 16, 17, 1000}) {
      DataLoader loader(numbers(size), world, {.global_batch = 4, .shuffle = true});
      const Indices first = one_pass(loader);
      EXPECT_NE(one_pass(loader), first);
      EXPECT_THAT(first, testing::WhenSorted(testing::ElementsAreArray(
                             sg::arange(size).to_vector<std::int64_t>())));
      loader.set_epoch(0);
      EXPECT_EQ(one_pass(loader), first);
    }
  });
}

TEST(DataLoader, AShortLastBatchIsKeptDroppedOrFilledFromTheNextEpoch) {
  on_ranks(1, [](ProcessGroup& world) {
    DataLoader kept(numbers(5), world, {.global_batch = 3});
    EXPECT_EQ(one_pass(kept), (Indices{0, 1, 2, 3, 4}));
    DataLoader dropped(numbers(5), world, {.global_batch = 3, .drop_last = true});
    EXPECT_EQ(one_pass(dropped), (Indices{0, 1, 2}));
    DataLoader endless(numbers(5), world, {.global_batch = 3, .endless = true});
    auto position = endless.begin();
    EXPECT_EQ((*++position).inputs.to_vector<std::int64_t>(), (Indices{3, 4, 0}));
  });
}

TEST(DataLoader, WeightsMakeTheAverageOverRanksAndMicrobatchesExact) {
  on_ranks(4, [](ProcessGroup& world) {
    std::vector<double> means;
    const sg::Tensor counted = sg::tensor(0);
    for (const sg::dist::Batch& batch : DataLoader(numbers(11), world, {.global_batch = 9})) {
      const sg::Tensor mean = sg::tensor(0.0);
      for (int index = 0; index < 2; ++index) {
        const sg::dist::Batch part = batch.microbatch(index, 2);
        mean += part.inputs.to(sg::float32).mean() * part.weight;
        counted += part.samples;
      }
      world.all_reduce(mean, sg::dist::ReduceOp::avg);
      means.push_back(mean.item());
    }
    world.all_reduce(counted);
    EXPECT_THAT(means, testing::Pointwise(testing::DoubleNear(1e-5), {4.0, 9.5}));
    EXPECT_EQ(counted.item(), 11);
  });
}

TEST(DataLoader, RandomNumbersFollowTheSampleInsideTheLoopAndTheRankOutside) {
  const auto noise_by_sample = [](int ranks) {
    sg::Tensor result;
    on_ranks(ranks, [&](ProcessGroup& world) {
      sg::manual_seed(5);
      const sg::Tensor noise = sg::zeros({10, 3});
      for (auto [indices, targets, weight] :
           DataLoader(numbers(10), world, {.global_batch = 5, .shuffle = true})) {
        noise += sg::scatter_add(sg::zeros({10, 3}), 0, indices.unsqueeze(1).expand({-1, 3}),
                                 sg::randn({indices.size(0), 3}));
      }
      world.all_reduce(noise);
      const sg::Tensor afterwards = sg::empty({ranks});
      world.all_gather(afterwards, sg::rand({1}));
      EXPECT_EQ((afterwards == afterwards[0]).sum().item(), 1);
      if (world.rank() == 0) result = noise;
    });
    return result;
  };
  EXPECT_TRUE(identical(noise_by_sample(3), noise_by_sample(1)));
}

TEST(DataLoader, RefusesWhatCannotWork) {
  on_ranks(1, [](ProcessGroup& world) {
    EXPECT_TRUE(
        fails_with([] { sg::dist::Dataset(sg::ones({3, 2}), sg::ones({4})); }, {"[3, 2] and [4]"}));
    EXPECT_TRUE(
        fails_with([&] { DataLoader(numbers(3), world, {.global_batch = 0}); }, {"global_batch"}));
    EXPECT_TRUE(fails_with([&] { DataLoader(numbers(0), world, {.endless = true}); },
                           {"at least one sample"}));
    const sg::dist::Dataset careless(
        4, [](const Indices&) { return std::pair(sg::ones({3}), sg::ones({3})); });
    EXPECT_TRUE(fails_with([&] { careless.get({0}); }, {"asked for 1", "[3]"}));
  });
}

}  // namespace
