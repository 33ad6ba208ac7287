// Statistics over the whole data-parallel group give the result of one rank.

#include "distributed/models.h"

namespace {

using sg::dist::ProcessGroup;
using support::fails_with;
using support::on_ranks;

/// A user's own module that mixes samples.
struct Centre : sg::nn::CrossSampleModule {
  sg::Tensor forward(const sg::Tensor& x) const {
    return x - sum_over_batch(x.sum(0)) / sg::maximum(sum_over_batch(sg::tensor(x.size(0))), 1);
  }
};

struct Net : sg::nn::Module {
  sg::Tensor forward(const sg::Tensor& x) const {
    return recompute ? sg::checkpoint(layers, x) : layers(x);
  }

  bool recompute = false;
  sg::nn::Handle<sg::nn::Sequential> layers = add<sg::nn::Sequential>(
      "layers", sg::nn::make<sg::nn::Conv2d>(2, 4, 3, 1, 1), sg::nn::make<sg::nn::BatchNorm2d>(4),
      sg::nn::make<sg::nn::Tanh>(), sg::nn::make<sg::nn::AvgPool2d>(2),
      sg::nn::make<sg::nn::Flatten>(), sg::nn::make<sg::nn::Linear>(16, 6),
      sg::nn::make<sg::nn::BatchNorm1d>(6, 0.1), sg::nn::make<sg::nn::Tanh>(),
      sg::nn::make<Centre>());
};

using Wrap = std::function<sg::dist::Parallel<Net>(sg::nn::Handle<Net>, const ProcessGroup&)>;

sg::dist::Parallel<Net> unwrapped(sg::nn::Handle<Net> net, const ProcessGroup& /*group*/) {
  return sg::dist::Parallel<Net>(std::move(net));
}
sg::dist::Parallel<Net> with_ddp(sg::nn::Handle<Net> net, const ProcessGroup& group) {
  return sg::dist::DDP(std::move(net), group, {.bucket_cap_mb = 0});
}
Wrap with_fsdp(const sg::dist::FSDPOptions& options) {
  return [=](sg::nn::Handle<Net> net, const ProcessGroup& group) {
    return sg::dist::FSDP(std::move(net), group, options);
  };
}

sg::Tensor images(std::int64_t count) {
  return sg::sin(sg::pow(sg::arange(count * 32), 2)).view({count, 2, 4, 4});
}

struct Training {
  int ranks;
  Wrap wrap;
  bool recompute = false;
  std::int64_t microbatches = 1;
  std::int64_t samples = 12;  // batches of 5, 5 and 2: unequal shares, and then empty ones
  bool shares_data = true;
};

/// Every rank's weights and buffers after an epoch.
std::vector<sg::StateDict> trained(const Training& run) {
  std::vector<sg::StateDict> states(run.ranks);
  on_ranks(run.ranks, [&](ProcessGroup& world) {
    sg::manual_seed(3);
    const auto model = run.wrap(sg::nn::make<Net>(), world);
    model->recompute = run.recompute;
    sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
    const sg::dist::Dataset data(images(run.samples), sg::arange(run.samples) / 3);
    const ProcessGroup readers = run.shares_data ? world : world.split(world.rank());
    for (const sg::dist::Batch& batch : sg::dist::DataLoader(data, readers, {.global_batch = 5})) {
      optimizer.zero_grad();
      for (std::int64_t part = 0; part < run.microbatches; ++part) {
        const auto [inputs, targets, weight] = batch.microbatch(part, run.microbatches);
        (sg::cross_entropy(model(inputs), targets.to(sg::int64)) * weight).backward();
      }
      optimizer.step();
    }
    states[world.rank()] = model->state_dict();
  });
  return states;
}

void expect_one_ranks_result(const Training& run, double tolerance = 1e-5) {
  const sg::StateDict expected = trained({1, unwrapped})[0];
  for (const sg::StateDict& state : trained(run))
    support::expect_same_state(state, expected, tolerance);
}

TEST(SharedBatchNorm, IsOneRanksUnderDdp) {
  expect_one_ranks_result({2, with_ddp});
  expect_one_ranks_result({3, with_ddp});
  expect_one_ranks_result({6, with_ddp, true});
}

TEST(SharedBatchNorm, IsOneRanksUnderEverySharding) {
  using enum sg::dist::ShardingStrategy;
  for (const auto strategy : {zero1, zero2, full})
    expect_one_ranks_result({3, with_fsdp({.sharding_strategy = strategy}), strategy == full});
  expect_one_ranks_result({4, with_fsdp({.shard_size = 2})});
}

TEST(SharedBatchNorm, IsOneRanksOnFeaturesThatTensorParallelismHasSplit) {
  const Wrap split = [](sg::nn::Handle<Net> net, const ProcessGroup& group) {
    sg::dist::parallelize(*net, group, {{"layers.5", sg::dist::TensorSplit::columns}});
    return unwrapped(std::move(net), group);
  };
  expect_one_ranks_result({.ranks = 2, .wrap = split, .shares_data = false});
}

TEST(SharedBatchNorm, IsNearOneRanksInMixedPrecision) {
  expect_one_ranks_result({3, with_fsdp({.mixed_precision = {.param_dtype = sg::bfloat16}})}, 2e-2);
}

TEST(SharedBatchNorm, LearnsNothingFromAMicrobatchOfFillersAlone) {
  // Each of 3 ranks has at most one of the 3 samples, so every second microbatch is a filler.
  sg::StateDict expected = trained({.ranks = 1, .wrap = unwrapped, .samples = 3})[0];
  for (auto& [name, tensor] : expected) {
    if (name.ends_with("num_batches_tracked")) tensor = tensor * 2;
  }
  support::expect_same_state(trained({3, with_ddp, false, 2, 3})[0], expected);
}

TEST(SharedBatchNorm, TakesARankWithNoRowsAndRefusesOneValueInAll) {
  on_ranks(2, [](ProcessGroup& world) {
    const sg::dist::DDP model(sg::nn::make<sg::nn::BatchNorm>(1), world);
    const sg::Tensor own = sg::tensor({{1.0}, {5.0}}).slice(0, 0, 2 * world.rank());
    EXPECT_TRUE(support::close(model(own), (own - 3) / 2));
    EXPECT_NEAR(model->running_var.item(), 1.7, 1e-6);
    EXPECT_TRUE(fails_with([&] { model(own.slice(0, 0, 1)); }, {"more than one value"}));
  });
}

TEST(SharedBatchNorm, LetsOneRankEvaluateAlone) {
  on_ranks(2, [](ProcessGroup& world) {
    const sg::dist::DDP model(sg::nn::make<sg::nn::BatchNorm>(2, 0), world);
    model->eval();
    if (world.rank() == 0) {
      EXPECT_TRUE(support::close(model(images(3)), images(3)));
    }
  });
}

TEST(SharedBatchNorm, NamesTheLayersWhenRanksRunDifferentOnes) {
  const auto diverge = [](ProcessGroup& world) {
    const sg::dist::DDP model(sg::nn::make<sg::nn::ModuleList<sg::nn::BatchNorm>>(2, 2), world);
    (*model)[world.rank()](images(3));
  };
  EXPECT_TRUE(
      fails_with([&] { on_ranks(2, diverge); }, {"statistics of '0'", "statistics of '1'"}));
}

TEST(SharedBatchNorm, IsRefusedByDataParallelInTrainingOnly) {
  const sg::dist::DataParallel model([] { return sg::nn::make<sg::nn::BatchNorm>(2, 0); },
                                     {sg::cpu, sg::Device::parse("cpu:1")});
  EXPECT_TRUE(fails_with([&] { model(images(4)); }, {"DataParallel", "BatchNorm"}));
  model->eval();
  EXPECT_TRUE(support::close(model(images(4)), images(4)));
}

}  // namespace
