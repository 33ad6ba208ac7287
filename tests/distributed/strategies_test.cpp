// What holds for every data-parallel strategy alike.

#include <random>

#include "distributed/wrapping.h"

namespace {

using namespace support;
namespace dist = sg::dist;
using dist::ProcessGroup;

TEST(Strategies, HoldAndSendWhatTheFormulasSay) {
  constexpr double p = 8 * (64 * 64 + 64) + 64;
  constexpr double n = 4;
  constexpr double others = (n - 1) / n;
  constexpr double small = 9 * 64;  // in buckets of their own, which go whole to every rank
  const std::map<std::string, std::pair<double, double>> state_and_traffic{
      {"ddp", {16 * p, 8 * (p - small) * others + 4 * small * (n - 1)}},
      {"zero1", {8 * p + 8 * p / n, 8 * p * others}},
      {"zero2", {4 * p + 12 * p / n, 8 * p * others}},
      {"fsdp", {16 * p / n, 12 * p * others}},
      {"hsdp", {16 * p / 2, 12 * p / 2 + 8 * (p / 2) / 2}}};
  for (const std::string& strategy : over_ranks) {
    on_ranks(4, [&](ProcessGroup& world) {
      const auto model = wrap(strategy, make_stack(8, 64), world);
      sg::optim::AdamW optimizer(model.parameters());
      std::int64_t before = 0;
      for (int step = 0; step < 2; ++step) {
        before = world.stats().bytes_sent;
        optimizer.zero_grad();
        model(input_of(world.rank(), 64)).sum().backward();
        optimizer.step();
        world.barrier();
      }
      const auto [state, traffic] = state_and_traffic.at(strategy);
      const sg::MemoryStats memory = sg::memory_stats();
      EXPECT_NEAR(memory.live_bytes, state, 0.02 * state) << strategy;
      EXPECT_EQ(memory.live(sg::MemoryKind::activations) + memory.live(sg::MemoryKind::gathered), 0)
          << strategy;
      EXPECT_NEAR(world.stats().bytes_sent - before, traffic, 0.01 * traffic) << strategy;
    });
  }
}

TEST(Strategies, PutOffWhatTheyCanUnderNoSync) {
  on_ranks(4, [](ProcessGroup& world) {
    const auto calls = [&](const std::string& strategy) {
      const auto model = wrap(strategy, make_stack(2, 8), world);
      const dist::CommStats before = world.stats();
      for (int part = 0; part < 4; ++part) {
        const auto accumulating = model.no_sync(part < 3);
        model(input_of(part, 8)).sum().backward();
      }
      const dist::CommStats after = world.stats();
      return std::array{after.all_gathers - before.all_gathers,
                        after.reduce_scatters - before.reduce_scatters,
                        after.all_reduces - before.all_reduces};
    };
    // There are three units, and each pass that reduces also votes on unused parameters.
    EXPECT_THAT(calls("zero1"), testing::ElementsAre(3, 3, 1));
    EXPECT_THAT(calls("zero2"), testing::ElementsAre(3, 4 * 3, 4));
    EXPECT_THAT(calls("hsdp"), testing::ElementsAre(4 * 5, 4 * 3, 4 + 3));
  });
}

TEST(Strategies, NeverShowStaleWeights) {
  const std::vector<std::function<void(const sg::nn::Module&)>> updates{
      [](const auto& model) { sg::optim::SGD(model.parameters(), {.lr = 0.1}).step(); },
      [](const sg::nn::Module& model) {
        for (const sg::Tensor& parameter : model.parameters()) {  // no version counter sees this
          auto* values = parameter.local().data_ptr<float>();
          for (const float grad : parameter.grad().to_vector<float>()) *values++ -= 0.1F * grad;
        }
      },
      [](const auto& model) { sg::nn::init::constant_(model.parameters()[1], 0.25); },
      [](const auto& model) { model.parameters()[0].local().mul_(2); }};
  under_every_strategy(4, [&](const std::string& strategy, ProcessGroup& world) {
    const auto plain = make_stack(2, 8);
    const auto model = wrap(strategy, make_stack(2, 8), world);
    for (std::size_t i = 0; i < updates.size(); ++i) {
      const sg::Tensor before = plain(input_of(0, 8));
      for (const auto& each : std::vector<sg::nn::Handle<Stack>>{plain, model}) {
        if (i < 2) each(input_of(0, 8)).sum().backward();  // else the root is still gathered
        updates[i](*each);
      }
      ASSERT_FALSE(close(plain(input_of(0, 8)), before));
      EXPECT_TRUE(close(model(input_of(0, 8)), plain(input_of(0, 8)))) << "update " << i;
    }
    model(input_of(0, 8)).sum().backward();
    if (strategy == "ddp") return;
    EXPECT_TRUE(fails_with([&] { model->scale.sum(); }, {"sharded"}));
  });
}

TEST(Strategies, RefuseAShardSizeThatDoesNotDivideTheRanks) {
  on_ranks(2, [](ProcessGroup& world) {
    EXPECT_TRUE(fails_with([&] { dist::FSDP(make_stack(1, 2), world, {.shard_size = 3}); },
                           {"3 does not divide the 2 ranks"}));
  });
}

TEST(Strategies, FinishUnevenInputsWithAFillerAndNameTheRankThatLeavesWithout) {
  const auto batches_of = [](int rank) { return rank == 0 ? 3 : 5; };
  const auto plain = make_stack(2, 4);
  sg::optim::SGD reference(plain.parameters(), {.lr = 0.1});
  for (int step = 0; step < 5; ++step) {
    reference.zero_grad();
    plain(step < 3 ? sg::cat({input_of(step, 4), input_of(step + 10, 4)}) : input_of(step + 10, 4))
        .mean()
        .backward();
    reference.step();
  }
  for (const std::string& strategy : over_ranks) {
    const auto job = [&](ProcessGroup& world, bool with_filler) {
      const auto model = wrap(strategy, make_stack(2, 4), world);
      sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
      for (int step = 0; with_filler || step < batches_of(world.rank()); ++step) {
        const std::int64_t samples = step < batches_of(world.rank()) ? 2 : 0;
        const dist::GlobalCount count = dist::count_over_ranks(samples, world);
        if (count.total == 0) break;
        optimizer.zero_grad();
        (model(input_of(step + 10 * world.rank(), 4)).mean() * count.weight(samples)).backward();
        optimizer.step();
      }
      if (with_filler) expect_same_state(model->state_dict(), plain->state_dict());
    };
    on_ranks(2, [&](ProcessGroup& world) { job(world, true); });
    EXPECT_TRUE(fails_with([&] { on_ranks(2, [&](ProcessGroup& world) { job(world, false); }); },
                           {"rank 0: left"}));
  }
}

TEST(Strategies, WeighTokensAndNotRanks) {
  on_ranks(2, [](ProcessGroup& world) {
    const std::int64_t tokens = world.rank() == 0 ? 1 : 3;
    const sg::Tensor loss_sum = sg::tensor(world.rank() == 0 ? 2.0 : 3.0).requires_grad_();
    const sg::Tensor loss =
        loss_sum / tokens * dist::count_over_ranks(tokens, world).weight(tokens);
    loss.backward();
    EXPECT_FLOAT_EQ(loss_sum.grad().item() / world.size(), 0.25);
    world.all_reduce(loss.detach(), dist::ReduceOp::avg);
    EXPECT_FLOAT_EQ(loss.item(), 1.25);
  });
}

TEST(Strategies, RunTheirCollectivesWhenARankIgnoresEveryTarget) {
  const auto plain = make_stack(2, 4);
  sg::cross_entropy(plain(input_of(1, 4)), sg::tensor({1, 3})).backward();
  const sg::StateDict expected = after_a_step(*plain);
  for (const std::string& strategy : over_ranks) {
    on_ranks(2, [&](ProcessGroup& world) {
      const auto model = wrap(strategy, make_stack(2, 4), world);
      const sg::Tensor targets = world.rank() == 0 ? sg::tensor({-100, -100}) : sg::tensor({1, 3});
      (sg::cross_entropy(model(input_of(world.rank(), 4)), targets) * 2).backward();
      expect_same_state(after_a_step(*model), expected);
    });
  }
}

struct Crumbs : sg::nn::Module {
  sg::Tensor forward() const { return six.sum() + one.sum() + scalar; }

  sg::Tensor& six = add_parameter("six", sg::ones({2, 3}));
  sg::Tensor& one = add_parameter("one", sg::ones({1}));
  sg::Tensor& scalar = add_parameter("scalar", sg::ones({}));
};

TEST(Strategies, DecayByGroupAndSaveTensorsSmallerThanTheWorld) {
  const TemporaryFolder folder;
  for (const std::string& strategy : over_ranks) {
    on_ranks(4, [&](ProcessGroup& world) {
      const auto model = wrap(strategy, sg::nn::make<Crumbs>(), world);
      sg::optim::AdamW optimizer({model->six, model->scalar}, {.lr = 0.1, .weight_decay = 0.1});
      optimizer.add_param_group({model->one}, {.lr = 0.1, .weight_decay = 0});
      (model() * 0).backward();
      optimizer.step();
      dist::Checkpointer saving(world);
      saving.add("model", *model);
      saving.save(folder.path(), 1);

      const auto other = wrap("fsdp", sg::nn::make<Crumbs>(), world);
      dist::Checkpointer loading(world);
      loading.add("model", *other);
      loading.resume(folder.path());
      expect_same_state(
          other->state_dict(),
          {{"six", sg::full({2, 3}, 0.99)}, {"one", sg::ones({1})}, {"scalar", sg::tensor(0.99)}},
          1e-7);
    });
  }
}

TEST(Strategies, FsdpKeepsFourKibibytesOfAThousandParameters) {
  on_ranks(4, [](ProcessGroup& world) {
    const dist::FSDP model(sg::nn::make<sg::nn::Linear>(32, 32, false), world);
    sg::optim::Adam optimizer(model.parameters());
    model(input_of(0, 32)).sum().backward();
    optimizer.step();
    world.barrier();
    EXPECT_EQ(sg::memory_stats().live_bytes, 4096);
  });
}

/// Random widths, ties, frozen parts and dropout, and a route that changes with every microbatch.
struct RandomModel : sg::nn::Module {
  explicit RandomModel(unsigned seed) {
    std::mt19937 dice(seed);
    width = 1 + dice() % 9;
    recompute = dice() % 2 == 0;
    for (unsigned count = 1 + dice() % 4; count > 0; --count)
      blocks->append(sg::nn::make<Block>(width));
    if (dice() % 3 == 0) (*blocks)[-1]->layer->weight = (*blocks)[0]->layer->weight;
    for (const sg::Tensor& parameter : blocks.parameters())
      parameter.requires_grad_(dice() % 4 != 0);
  }
  sg::Tensor forward(sg::Tensor x, unsigned route) const {
    x = x.slice(1, 0, width) * gain;
    for (int hop = 0; hop < 3; ++hop, route /= 5) {
      const auto& block = (*blocks)[route % blocks->size()];
      x = drop(recompute ? sg::checkpoint(block, x) : block(x));
    }
    return sg::mean(x * x);
  }

  std::int64_t width;
  bool recompute;
  sg::Tensor& gain = add_parameter("gain", sg::ones({}));
  sg::nn::Handle<sg::nn::ModuleList<Block>> blocks = add<sg::nn::ModuleList<Block>>("blocks");
  sg::nn::Handle<sg::nn::Dropout> drop = add<sg::nn::Dropout>("drop", 0.3);
};

sg::StateDict train(const dist::Parallel<RandomModel>& model, const ProcessGroup& world,
                    unsigned seed) {
  std::mt19937 dice(seed);
  const sg::Tensor data = sg::sin(sg::arange(17 * 9).view({17, 9}));
  sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.5, .weight_decay = 0.1});
  const std::int64_t parts = 1 + dice() % 3;
  const bool defers = dice() % 2 == 0;
  for (const dist::Batch& batch : dist::DataLoader(
           {data, data}, world,
           {.global_batch = std::int64_t{3} + static_cast<int>(dice() % 6), .shuffle = true})) {
    optimizer.zero_grad();
    for (int pass = 0; pass < 2; ++pass) {
      const unsigned route = dice();
      for (std::int64_t part = 0; part < parts; ++part) {
        const auto [x, y, weight] = batch.microbatch(part, parts);
        const auto accumulating = model.no_sync(defers && (pass == 0 || part + 1 < parts));
        (model(x, route) * weight).backward();
      }
    }
    sg::optim::clip_grad_norm_(model.parameters(), 0.5);
    optimizer.step();
  }
  return model->state_dict();
}

TEST(Strategies, AgreeWithOneRankOnRandomModels) {
  for (unsigned seed = 0; seed < 120; ++seed) {
    const auto make = [&] {
      sg::manual_seed(seed);
      return sg::nn::make<RandomModel>(seed);
    };
    sg::StateDict expected;
    on_ranks(1,
             [&](ProcessGroup& world) { expected = train(dist::Parallel(make()), world, seed); });

    std::mt19937 dice(~seed);
    const int ranks = 1 + static_cast<int>(dice() % 6);
    const std::string strategy = seed % 6 == 5 ? "dp" : over_ranks[seed % 6];
    dist::FSDPOptions options{.reshard_after_forward = dice() % 2 == 0,
                              .prefetch = static_cast<int>(dice() % 3)};
    if (dice() % 2 == 0) options.auto_wrap_policy = dist::wrap_by_size(dice() % 60);
    std::vector<sg::Device> devices(ranks);
    for (int i = 0; i < ranks; ++i) devices[i].index = i;
    on_ranks(strategy == "dp" ? 1 : ranks, [&](ProcessGroup& world) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << strategy << " on " << ranks);
      const auto model = strategy == "dp" ? dist::DataParallel(make, devices)
                                          : wrap(strategy, make(), world, options);
      expect_same_state(train(model, world, seed), expected, 1e-5);
    });
  }
}

}  // namespace
