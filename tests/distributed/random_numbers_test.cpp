// Which random numbers a model and a dataset meet, on any layout.

#include <set>

#include "distributed/models.h"

namespace {

using namespace support;
namespace dist = sg::dist;
namespace nn = sg::nn;
using dist::ProcessGroup;
using sg::Tensor;
using Numbers = std::vector<float>;

dist::Dataset ones() { return {sg::ones({6, 5, 64}), sg::ones({6})}; }

/// What `body` gives for each microbatch of each rank, in the order of the samples.
std::vector<Numbers> per_share(int ranks, const dist::Dataset& dataset, std::int64_t parts,
                               const std::function<Tensor(const Tensor&)>& body) {
  std::vector<Numbers> found(ranks * parts);
  on_ranks(ranks, [&](ProcessGroup& world) {
    sg::manual_seed(1);
    for (const dist::Batch& batch : dist::DataLoader(dataset, world, {.global_batch = 6})) {
      for (std::int64_t part = 0; part < parts; ++part)
        found[world.rank() * parts + part] =
            body(batch.microbatch(part, parts).inputs).to_vector<float>();
    }
  });
  return found;
}

Numbers joined(const std::vector<Numbers>& parts) {
  Numbers all;
  for (const Numbers& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

/// How many different rows of `length` numbers there are.
std::size_t distinct_rows(const Numbers& numbers, std::int64_t length) {
  std::set<Numbers> rows;
  for (auto row = numbers.begin(); row != numbers.end(); row += length)
    rows.emplace(row, row + length);
  return rows.size();
}

TEST(RandomNumbers, OfAPaddedSampleDoNotDependOnItsPadding) {
  // The first 3 positions of each sample, from microbatches that are cut to different lengths.
  const auto dropped = [](std::int64_t parts) {
    std::vector<Numbers> found;
    on_ranks(1, [&](ProcessGroup& world) {
      sg::manual_seed(1);
      for (const auto& batch :
           dist::DataLoader(ones(), world, {.global_batch = 6, .padded = true})) {
        for (std::int64_t part = 0; part < parts; ++part) {
          const Tensor x =
              sg::dropout(batch.microbatch(part, parts).inputs.slice(1, 0, 5 - part), 0.5);
          const Tensor heads = x.view({x.size(0), -1, 4, 16}).transpose(1, 2);
          const sg::AttentionOptions options{.dropout_p = 0.5, .is_causal = true};
          const Tensor mixed = sg::scaled_dot_product_attention(heads, heads, heads, options)
                                   .transpose(1, 2)
                                   .flatten(2);
          found.push_back(sg::scaled_dot_product_attention(mixed, mixed, mixed, options)
                              .slice(1, 0, 3)
                              .to_vector<float>());
        }
      }
    });
    return joined(found);
  };
  EXPECT_TRUE(close(sg::from_data(dropped(3)), sg::from_data(dropped(1))));
  EXPECT_GE(distinct_rows(dropped(1), 3 * 64), 5);
}

TEST(RandomNumbers, DifferForEverySampleWhereverTheBatchDimensionIs) {
  const std::vector<std::function<Tensor(const Tensor&)>> time_first{
      [](const Tensor& x) { return sg::dropout(x.transpose(0, 1), 0.5); },
      [](const Tensor& x) { return sg::dropout(x.transpose(0, 1).reshape({5, -1}), 0.5); },
      [](const Tensor& x) { return sg::rand({5, x.size(0), 64}); }};
  for (const auto& body : time_first) {
    EXPECT_EQ(distinct_rows(joined(per_share(3, ones(), 1, body)), 64), 30);
    EXPECT_EQ(distinct_rows(joined(per_share(1, ones(), 2, body)), 64), 30);
  }
}

TEST(RandomNumbers, AreTheSameForAllSamplesOnAWeight) {
  const auto body = [](const Tensor& /*x*/) {
    return sg::dropout(nn::Linear(6, 6).weight * 2, 0.5);
  };
  const Numbers alone = per_share(1, ones(), 1, body)[0];
  EXPECT_THAT(per_share(3, ones(), 1, body), testing::Each(alone));
}

TEST(RandomNumbers, AreTheSameForAllSamplesOnAParameterThatWasDrawn) {
  struct Drawn : nn::Module {
    Tensor& weight = add_parameter("weight", sg::rand({6, 64}) + 1);
  };
  const auto body = [](const Tensor& /*x*/) {
    return (sg::dropout(Drawn().weight, 0.5) > 0).to(sg::float32);
  };
  EXPECT_THAT(per_share(3, ones(), 1, body), testing::Each(per_share(1, ones(), 1, body)[0]));
}

TEST(RandomNumbers, FollowTheSamplesOfAParameterThatIsExpandedToThem) {
  const auto body = [](const Tensor& x) {
    return sg::dropout(nn::Linear(64, 1).weight.expand({x.size(0), 64}), 0.5);
  };
  EXPECT_EQ(joined(per_share(6, ones(), 1, body)), per_share(1, ones(), 1, body)[0]);
}

TEST(RandomNumbers, OfADatasetBelongToItsSamples) {
  const auto as_is = [](const Tensor& x) { return x; };
  const dist::Dataset in_a_loop(6, [](const std::vector<std::int64_t>& indices) {
    std::vector<Tensor> noise(indices.size());
    for (Tensor& sample : noise) sample = sg::randn({5});
    return std::pair(sg::stack(noise), sg::stack(noise));
  });
  EXPECT_EQ(distinct_rows(joined(per_share(3, in_a_loop, 1, as_is)), 5), 6);

  const auto per_sample = dist::Dataset::per_sample(6, [](std::int64_t index) {
    if (index % 2 == 0) sg::rand({3});  // samples may draw different amounts
    return std::pair(sg::randn({4}), sg::tensor(index));
  });
  const Numbers alone = per_share(1, per_sample, 1, as_is)[0];
  EXPECT_EQ(distinct_rows(alone, 4), 6);
  for (const int ranks : {2, 4}) EXPECT_EQ(joined(per_share(ranks, per_sample, 1, as_is)), alone);
}

/// The masks of one epoch, from a loader of its own.
Numbers epoch_of_masks(const ProcessGroup& world) {
  std::vector<Numbers> masks;
  for (const auto& [x, y, weight] : dist::DataLoader(ones(), world, {.global_batch = 6}))
    masks.push_back(dist::all_gather(sg::dropout(x, 0.5), world).to_vector<float>());
  return joined(masks);
}

TEST(RandomNumbers, AreFreshInEachEpochOfALoaderThatIsBuiltAnew) {
  const auto three_epochs = [](int ranks) {
    Numbers masks;
    on_ranks(ranks, [&](ProcessGroup& world) {
      sg::manual_seed(1);
      const Numbers own =
          joined({epoch_of_masks(world), epoch_of_masks(world), epoch_of_masks(world)});
      if (world.rank() == 0) masks = own;
    });
    return masks;
  };
  const Numbers alone = three_epochs(1);
  EXPECT_EQ(distinct_rows(alone, 6 * 5 * 64), 3);
  EXPECT_EQ(three_epochs(3), alone);
}

TEST(RandomNumbers, OfALoaderThatIsBuiltAnewGoOnAfterResuming) {
  const TemporaryFolder folder;
  Numbers unbroken;
  on_ranks(1, [&](ProcessGroup& world) {
    sg::manual_seed(1);
    epoch_of_masks(world);
    dist::Checkpointer(world).save(folder.path(), 1);
    unbroken = epoch_of_masks(world);
  });
  on_ranks(2, [&](ProcessGroup& world) {
    sg::manual_seed(2);
    dist::Checkpointer(world).resume(folder.path());
    EXPECT_EQ(epoch_of_masks(world), unbroken);
  });
}

TEST(RandomNumbers, DoNotChangeForALoopThatDrewNone) {
  on_ranks(1, [](ProcessGroup& world) {
    sg::manual_seed(1);
    const Numbers expected = epoch_of_masks(world);
    sg::manual_seed(1);
    for (const auto& [x, y, weight] : dist::DataLoader(ones(), world, {.global_batch = 6})) x.sum();
    EXPECT_EQ(epoch_of_masks(world), expected);
  });
}

/// One Dropout for all blocks, dropout in the model's own loop, and noise that every stage draws.
struct SharedDropout : Stack {
  SharedDropout() : Stack(4, 64) {}
  Tensor forward(const dist::Stage& stage, Tensor x) const {
    const Tensor noise = sg::randn(x.shape());
    if (stage.first) x = x * scale + noise;
    for (std::int64_t i = 0; i < blocks->size(); ++i) {
      const auto block = [this, i](const Tensor& h) {
        return drop((*blocks)[i](sg::dropout(h, 0.1)));
      };
      if (!stage.has(i)) continue;
      const Tensor keep = sg::rand({x.size(0), 1, 1});  // before the stage first reads its input
      x = keep * (i % 2 == 0 ? sg::checkpoint(block, x) : block(x));
    }
    return stage.last ? sg::mse_loss(x, noise) : x;
  }
  nn::Handle<nn::Dropout> drop = add<nn::Dropout>("drop", 0.2);
};

TEST(RandomNumbers, OfAModuleThatSeveralStagesCallAreThoseOfOneRank) {
  const auto train = [](ProcessGroup& world) {
    sg::manual_seed(1);
    const auto model = nn::make<SharedDropout>();
    dist::Pipeline pipeline(world);
    pipeline.partition(*model, {.before = {"scale"}, .blocks = "blocks"});
    for (const dist::Batch& batch :
         dist::DataLoader(ones(), world.split(world.rank()), {.global_batch = 3})) {
      pipeline.step(dist::Parallel(model), 3, [&](std::int64_t part, const Tensor& received) {
        const Tensor x = batch.microbatch(part, 3).inputs;
        return model(pipeline.stage(), received.defined() ? received : x);
      });
    }
    return after_a_step(*model);
  };
  sg::StateDict expected;
  on_ranks(1, [&](ProcessGroup& world) { expected = train(world); });
  for (const int stages : {2, 4})
    on_ranks(stages, [&](ProcessGroup& world) { expect_same_state(train(world), expected); });
}

}  // namespace
