#include <atomic>
#include <cmath>
#include <set>
#include <thread>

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
  for (const auto& [inputs, targets, weight] : loader) {
    EXPECT_TRUE(identical(targets, inputs * 10));
    for (const std::int64_t index : inputs.to_vector<std::int64_t>()) seen.push_back(index);
  }
  return seen;
}

TEST(DataLoader, ABatchHasAsManyTensorsAsItsDataset) {
  using sg::dist::Dataset;
  const sg::Tensor x = sg::arange(7);
  const auto three = [](const sg::Tensor& of) { return std::vector{of, of * 10, of * 100}; };
  const Dataset stored({x, x * 10, x * 100});
  on_ranks(2, [&](ProcessGroup& world) {
    for (const Dataset& dataset :
         {stored, stored.cache(),
          Dataset(7, [&](const Indices& indices) { return three(sg::from_data(indices)); }),
          Dataset::per_sample(7, [&](std::int64_t index) { return three(sg::tensor(index)); }),
          Dataset{x}.map([&](const Dataset::Tensors& one) { return three(one[0]); })}) {
      DataLoader loader(dataset, world, {.global_batch = 7});
      const sg::dist::Batch part = (*loader.begin()).microbatch(1, 2).to(sg::Device{.index = 1});
      const sg::Tensor own = world.rank() == 0 ? x.slice(0, 2, 4) : x.slice(0, 6);
      const auto [first, second, third] = part.unpack<3>();
      EXPECT_TRUE(identical(first.to(sg::cpu), own));
      EXPECT_TRUE(identical(second.to(sg::cpu), own * 10));
      EXPECT_TRUE(identical(third.to(sg::cpu), own * 100));
      EXPECT_EQ(third.device().index, 1);
      EXPECT_TRUE(fails_with([&] { part[3]; }, {"no tensor 3 among 3"}));
      EXPECT_TRUE(
          fails_with([&] { [[maybe_unused]] const auto [a, b, weight] = part; }, {"unpack<3>"}));
    }
    DataLoader alone({x}, world, {.global_batch = 2});
    EXPECT_EQ((*alone.begin()).microbatch(0, 1).unpack<1>()[0].item(), world.rank());
  });
  EXPECT_TRUE(fails_with([&] { stored.get({0}); }, {"3 tensors", "get_all"}));
  EXPECT_TRUE(fails_with([&] { Dataset({x, x, sg::arange(6)}); }, {"one row", "[7] and [6]"}));
}

TEST(DataLoader, WeightedDrawsFollowTheWeightsOnAnyRanksAndResume) {
  const sg::dist::DataLoaderOptions options{
      .global_batch = 3000, .seed = 5, .endless = true, .sample_weights = {0, 1, 6, 0, 3, 0}};
  sg::StateDict position;
  sg::Tensor second_batch;
  on_ranks(1, [&](ProcessGroup& world) {
    DataLoader loader(numbers(6), world, options);
    auto batches = loader.begin();
    const sg::Tensor drawn = (*batches).inputs;
    for (int sample = 0; sample < 6; ++sample) {
      const double expected = 300 * options.sample_weights[sample];
      EXPECT_NEAR((drawn == sample).sum().item(), expected, 4 * std::sqrt(expected)) << sample;
    }
    position = loader.state_dict();
    second_batch = (*++batches).inputs;
    EXPECT_FALSE(identical(second_batch, drawn));

    for (const std::vector<double>& wrong :
         {std::vector<double>{1}, {0, 0}, {2, -1}, {1, NAN}, {1, INFINITY}})
      EXPECT_TRUE(fails_with([&] { DataLoader(numbers(2), world, {.sample_weights = wrong}); },
                             {"weight"}));
  });
  on_ranks(3, [&](ProcessGroup& world) {
    DataLoader loader(numbers(6), world, options);
    loader.load_state_dict(position);
    EXPECT_TRUE(identical((*loader.begin()).inputs, second_batch.chunk(3)[world.rank()]));
  });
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
      for (const auto& [indices, targets, weight] :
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

TEST(DataLoader, WorkersFetchAheadWithTheSameResultsAndStay) {
  on_ranks(1, [](ProcessGroup& world) {
    std::mutex mutex;
    std::set<std::thread::id> fetchers;
    std::atomic<int> fetched = 0;
    const sg::dist::Dataset noisy = numbers(20).map([&](const sg::Tensor& x, const sg::Tensor& y) {
      const std::scoped_lock lock(mutex);
      fetchers.insert(std::this_thread::get_id());
      ++fetched;
      return std::pair(x + sg::rand(x.shape()), y);
    });
    const auto two_epochs = [&](int workers) {
      DataLoader loader(noisy, world, {.global_batch = 3, .shuffle = true, .num_workers = workers});
      std::vector<sg::Tensor> seen;
      fetched = 0;
      for (int epoch = 0; epoch < 2; ++epoch) {
        for (const sg::dist::Batch& batch : loader) {
          while (fetched < 1 + 2 * workers) std::this_thread::yield();
          seen.push_back(batch.inputs);
        }
      }
      return sg::cat(seen);
    };
    const sg::Tensor with_workers = two_epochs(2);
    EXPECT_EQ(fetchers.size(), 2);
    EXPECT_FALSE(fetchers.contains(std::this_thread::get_id()));
    EXPECT_TRUE(identical(with_workers, two_epochs(0)));
  });
}

TEST(DataLoader, AWorkersExceptionReachesTheCallerAtItsBatch) {
  on_ranks(1, [](ProcessGroup& world) {
    const sg::dist::Dataset faulty = numbers(9).map([](const sg::Tensor& x, const sg::Tensor& y) {
      if (x[0].item() == 4) throw std::out_of_range("sample 4");
      return std::pair(x, y);
    });
    DataLoader loader(faulty, world, {.global_batch = 2, .num_workers = 2});
    for (int epoch = 0; epoch < 2; ++epoch) {
      std::int64_t samples = 0;
      EXPECT_THROW(for (const sg::dist::Batch& batch : loader) samples += batch.samples,
                   std::out_of_range);
      EXPECT_EQ(samples, 4);
    }
  });
}

TEST(DataLoader, ResumesOnAnotherNumberOfRanks) {
  sg::StateDict position;
  on_ranks(2, [&](ProcessGroup& world) {
    DataLoader loader(numbers(24), world, {.global_batch = 4, .num_workers = 1});
    int steps = 0;
    for ([[maybe_unused]] const auto& batch : loader) {
      if (++steps == 2) break;
    }
    if (world.rank() == 0) position = loader.state_dict();
  });
  on_ranks(4, [&](ProcessGroup& world) {
    DataLoader loader(numbers(24), world, {.global_batch = 4});
    loader.load_state_dict(position);
    loader.set_epoch(loader.epoch());
    const int own = world.rank();
    EXPECT_EQ(one_pass(loader), (Indices{8 + own, 12 + own, 16 + own, 20 + own}));
    EXPECT_EQ(loader.state_dict().at("epoch").item(), 1);
    EXPECT_EQ(one_pass(loader).size(), 6);
    EXPECT_TRUE(fails_with([&] { DataLoader(numbers(25), world, {}).load_state_dict(position); },
                           {"24 samples", "25"}));
  });
}

TEST(DataLoader, CountsEachEvaluationSampleOnce) {
  on_ranks(2, [](ProcessGroup& world) {
    const sg::Tensor right = sg::tensor(0.0);
    for (const sg::dist::Batch& batch : DataLoader(numbers(5), world, {.global_batch = 2}))
      right += (batch.inputs == 0).to(sg::float32).mean() * batch.samples;
    world.all_reduce(right);
    EXPECT_FLOAT_EQ(right.item() / 5, 0.2);
  });
}

TEST(DataLoader, BalancingShrinksASlowRanksShareAndKeepsTheBatch) {
  on_ranks(3, [](ProcessGroup& world) {
    std::int64_t last_share = 0;
    double expected = 5.5;
    for (const sg::dist::Batch& batch : DataLoader(
             numbers(60), world,
             {.global_batch = 12, .num_workers = 1, .prefetch_factor = 1, .balance = true})) {
      if (world.rank() == 1)
        std::this_thread::sleep_for(std::chrono::milliseconds(40 * batch.samples));
      const sg::Tensor mean = batch.inputs.to(sg::float64).mean() * batch.weight;
      world.all_reduce(mean, sg::dist::ReduceOp::avg);
      EXPECT_NEAR(mean.item(), std::exchange(expected, expected + 12), 1e-9);
      last_share = batch.samples;
    }
    EXPECT_GE(last_share, 1);
    EXPECT_LT(last_share, world.rank() == 1 ? 4 : 11);
  });
}

TEST(Dataset, CachesTheSameNoiseWhicheverStepFetchesASampleFirst) {
  support::on_ranks(1, [](sg::dist::ProcessGroup& world) {
    const auto noise_after_loop = [&](std::uint64_t seed) {
      const sg::dist::Dataset cached = sg::dist::Dataset(sg::zeros({6, 2}), sg::zeros({6}))
                                           .map([](const std::vector<sg::Tensor>& all) {
                                             return std::vector{sg::rand_like(all[0]), all[1]};
                                           })
                                           .cache();
      for (const auto& batch :
           sg::dist::DataLoader(cached, world, {.global_batch = 2, .shuffle = true, .seed = seed}))
        EXPECT_FALSE(support::identical(batch.inputs[0], batch.inputs[1]));
      return cached.get_all({0, 1, 2, 3, 4, 5})[0];
    };
    EXPECT_TRUE(support::identical(noise_after_loop(1), noise_after_loop(2)));
  });
}

TEST(Dataset, CachesEachSampleOnceAndReadsMappedFiles) {
  const TemporaryFolder folder;
  write_file(folder / "bytes", "..abcdef");
  const std::int64_t live_before = sg::memory_stats().live_bytes;
  const sg::Tensor mapped = sg::from_file(folder / "bytes", sg::uint8, 2).view({3, 2});
  EXPECT_EQ(sg::memory_stats().live_bytes, live_before);
  std::int64_t prepared = 0;
  const sg::dist::Dataset dataset = sg::dist::Dataset(mapped, mapped)
                                        .map([&](const sg::Tensor& x, const sg::Tensor& y) {
                                          prepared += x.size(0);
                                          return std::pair(x.to(sg::int64) - 'a', y);
                                        })
                                        .cache();
  dataset.get({2, 1}).first.zero_();
  EXPECT_EQ(dataset.get({2, 0, 2}).first.to_vector<std::int64_t>(), (Indices{4, 5, 0, 1, 4, 5}));
  EXPECT_EQ(prepared, 3);
  mapped.zero_();
  EXPECT_EQ(read_file(folder / "bytes"), "..abcdef");
  EXPECT_TRUE(fails_with([&] { sg::from_file(folder / "bytes", sg::int32, 2); },
                         {"bytes 2 to 8", "int32"}));
}

TEST(DistributedSampler, GivesEachSampleToOneRank) {
  on_ranks(3, [](ProcessGroup& world) {
    sg::dist::DistributedSampler sampler(20, world);
    const Indices first = sampler.indices();
    const sg::Tensor counts =
        sg::scatter_add(sg::zeros({20}), 0, sg::from_data(first), sg::ones({20}));
    world.all_reduce(counts);
    EXPECT_TRUE(identical(counts, sg::ones({20})));
    sampler.set_epoch(1);
    EXPECT_NE(sampler.indices(), first);
    EXPECT_EQ(sg::dist::DistributedSampler(20, world, {.drop_last = true}).indices().size(), 6);
  });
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
