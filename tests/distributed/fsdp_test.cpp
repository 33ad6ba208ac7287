#include "distributed/models.h"

namespace {

using namespace support;
using sg::dist::FSDP;
using sg::dist::ProcessGroup;

using Script = std::function<void(const sg::nn::Handle<Stack>&, int rank, double weight)>;

void plain_step(const sg::nn::Handle<Stack>& model, int rank, double weight) {
  (model(input_of(rank, model->scale.numel())).sum() * weight).backward();
}

/// Runs `script` on each rank of a sharded model, and for each rank on a plain one, and compares.
/// Returns what the script asked of rank 0's group.
sg::dist::CommStats expect_like_one_rank(int ranks, const Script& script,
                                         const sg::dist::FSDPOptions& options = {}) {
  constexpr std::int64_t blocks = 4;
  constexpr std::int64_t width = 7;
  const auto plain = make_stack(blocks, width);
  for (int rank = 0; rank < ranks; ++rank) script(plain, rank, 1.0 / ranks);
  std::vector<bool> has_gradient;
  for (const sg::Tensor& parameter : plain.parameters())
    has_gradient.push_back(parameter.grad().defined());
  const sg::StateDict expected = after_a_step(*plain);

  sg::dist::CommStats stats;
  on_ranks(ranks, [&](ProcessGroup& world) {
    const FSDP model(make_stack(blocks, width), world, options);
    script(model, world.rank(), 1);
    if (world.rank() == 0) stats = world.stats();
    for (std::size_t i = 0; i < has_gradient.size(); ++i)
      EXPECT_EQ(model.parameters()[i].grad().defined(), has_gradient[i]) << i;
    expect_same_state(after_a_step(*model), expected);
  });
  return stats;
}

TEST(Fsdp, GathersEachBlockTwiceAndReducesItOnce) {
  for (const bool recompute : {false, true}) {
    for (const int prefetch : {0, 1, 3}) {
      const auto two_steps = [&](const auto& model, int rank, double weight) {
        model->recompute = recompute;
        plain_step(model, rank, weight);
        plain_step(model, rank + 9, weight);  // now the order is known, and gradients accumulate
      };
      const auto stats = expect_like_one_rank(3, two_steps, {.prefetch = prefetch});
      EXPECT_EQ(stats.all_gathers, 2 * (2 * 4 + 1));
      EXPECT_EQ(stats.reduce_scatters, 2 * (4 + 1));
    }
  }
  EXPECT_EQ(expect_like_one_rank(2, plain_step, {.reshard_after_forward = false}).all_gathers,
            4 + 1);
}

TEST(Fsdp, WorksOnOneRankAndWithEmptyShards) {
  for (const int ranks : {1, 9}) expect_like_one_rank(ranks, plain_step);
}

TEST(Fsdp, NestsUnits) {
  const auto everything = [](const sg::nn::Module&) { return true; };
  EXPECT_EQ(expect_like_one_rank(2, plain_step, {.auto_wrap_policy = everything}).reduce_scatters,
            4 + 1);
  EXPECT_EQ(expect_like_one_rank(2, plain_step,
                                 {.auto_wrap_policy = sg::dist::wrap_by_type<sg::nn::Dropout>()})
                .reduce_scatters,
            1);
}

TEST(Fsdp, WrapsBySize) {
  const auto units = [](std::int64_t least) {
    return expect_like_one_rank(2, plain_step, {.auto_wrap_policy = sg::dist::wrap_by_size(least)})
        .reduce_scatters;
  };
  EXPECT_EQ(units(7 * 7 + 7), 4 + 1);
  EXPECT_EQ(units(7 * 7 + 8), 1);
}

TEST(Fsdp, FrozenBlocksDoNotRaiseThePeakOrGetState) {
  on_ranks(2, [](ProcessGroup& world) {
    const auto peak = [&](int frozen) {
      const FSDP model(make_stack(8, 64), world);
      for (int i = 0; i < frozen; ++i) (*model->blocks)[i + 1]->requires_grad_(false);
      std::int64_t highest = 0;
      for (const auto& block : *model->blocks) {
        block->layer->register_forward_hook([&](std::vector<sg::Tensor>& outputs) {
          outputs[0].register_hook([&](const sg::Tensor&) {
            highest = std::max(highest, sg::memory_stats().live(sg::MemoryKind::gathered));
            return sg::Tensor();
          });
        });
      }
      sg::optim::AdamW optimizer(model.parameters());
      plain_step(model, world.rank(), 1);
      optimizer.step();
      EXPECT_EQ(optimizer.state_dict().contains("state.3.exp_avg"), frozen == 0);
      return highest;
    };
    const std::int64_t trainable = peak(0);
    EXPECT_GT(trainable, 0);
    EXPECT_LE(peak(7), trainable);
  });
}

TEST(Fsdp, TakesTwoForwardsAndOneBackward) {
  for (const bool recompute : {false, true}) {
    expect_like_one_rank(2, [&](const auto& model, int rank, double weight) {
      model->recompute = recompute;
      const sg::Tensor first = model(input_of(rank, 7));
      {
        const sg::NoGrad evaluating;
        model(first);
      }
      ((first * model(input_of(rank + 5, 7))).mean() * weight).backward();
    });
  }
}

TEST(Fsdp, TakesRepeatedSkippedAndReorderedBlocks) {
  expect_like_one_rank(2, [](const auto& model, int rank, double weight) {
    for (const std::vector<std::int64_t>& route :
         {std::vector<std::int64_t>{2, 0, 0, 2}, {0, 1}, {1, 2, 0}}) {
      model->route = route;
      plain_step(model, rank, weight);
    }
  });
}

TEST(Fsdp, TakesACheckpointAroundTheWholeModel) {
  expect_like_one_rank(2, [](const auto& model, int rank, double weight) {
    const auto squared = [model](const sg::Tensor& x) { return sg::pow(model(x), 2); };
    (sg::checkpoint(squared, input_of(rank, 7)).mean() * weight).backward();
  });
}

TEST(Fsdp, AnOutputCanBeWrittenInPlace) {
  expect_like_one_rank(2, [](const auto& model, int rank, double weight) {
    model(input_of(rank, 7)).mul_(weight).sum().backward();
  });
}

TEST(Fsdp, LeavesFrozenParametersAlone) {
  const auto stats = expect_like_one_rank(2, [](const auto& model, int rank, double weight) {
    model->requires_grad_(false);
    (*model->blocks)[1]->layer->bias.requires_grad_();
    plain_step(model, rank, weight);
  });
  EXPECT_EQ(stats.reduce_scatters, 1);
}

TEST(Fsdp, GivesInputGradientsWithoutReducing) {
  const auto input_gradient = [](const sg::nn::Handle<Stack>& model) {
    const sg::Tensor x = input_of(0, 7).requires_grad_();
    return sg::autograd::grad({model(x).sum()}, {x})[0];
  };
  on_ranks(2, [&](ProcessGroup& world) {
    const FSDP model(make_stack(3, 7), world);
    EXPECT_TRUE(close(input_gradient(model), input_gradient(make_stack(3, 7))));
    EXPECT_EQ(world.stats().reduce_scatters, 0);
  });
}

TEST(Fsdp, RecoversFromAnErrorThatAllRanksCatch) {
  expect_like_one_rank(2, [](const auto& model, int rank, double weight) {
    EXPECT_THROW(model(sg::ones({2, 7}, {.dtype = sg::float64})), sg::Error);
    plain_step(model, rank, weight);
  });
}

struct Tied : sg::nn::Module {
  Tied() { head->weight = embedding->weight; }
  sg::Tensor forward(const sg::Tensor& ids, bool shifted) const {
    return head(shifted ? embedding(ids) + shift : embedding(ids));
  }

  sg::Tensor& shift = add_parameter("shift", sg::Shape{});
  sg::nn::Handle<sg::nn::Embedding> embedding = add<sg::nn::Embedding>("embedding", 5, 3);
  sg::nn::Handle<sg::nn::Linear> head = add<sg::nn::Linear>("head", 3, 5);
};

TEST(Fsdp, ATiedWeightHasOneOwnerAndAParameterMayBeUnusedOnOneRank) {
  const auto loss = [](const auto& model, int rank) {
    return sg::sin(model(sg::tensor({rank, 4}), rank == 1)).sum();
  };
  on_ranks(2, [&](ProcessGroup& world) {
    sg::manual_seed(0);
    const auto plain = sg::nn::make<Tied>();
    ((loss(plain, 0) + loss(plain, 1)) / 2).backward();
    sg::manual_seed(0);
    const FSDP model(std::make_unique<Tied>(), world,
                     {.auto_wrap_policy = [](const sg::nn::Module&) { return true; }});
    loss(model, world.rank()).backward();
    EXPECT_EQ(world.stats().reduce_scatters,
              2);  // the root with the tied weight, and the head's bias
    expect_same_state(after_a_step(*model), after_a_step(*plain));
  });
}

TEST(Fsdp, HoldsItsShareOfTheStateAndAFewBlocks) {
  constexpr std::int64_t block = (64 * 64 + 64) * 4;
  constexpr std::int64_t share = (16 * block + 64 * 4) / 4;
  on_ranks(4, [](ProcessGroup& world) {
    {
      const FSDP model(make_stack(16, 64), world);
      EXPECT_LT(sg::memory_stats().peak_bytes, share + 1024) << "it was built whole";
      sg::optim::AdamW optimizer(model.parameters());
      for (int step = 0; step < 3; ++step) {
        optimizer.zero_grad();
        plain_step(model, world.rank(), 1);
        optimizer.step();
      }
      world.barrier();
      EXPECT_EQ(sg::memory_stats().live_bytes, 4 * share);
      // Two blocks' weights and two blocks' gradients, and activations about as large as two more.
      EXPECT_LT(sg::memory_stats().peak_bytes, 4 * share + 6 * block);
    }
    EXPECT_EQ(sg::memory_stats().live_bytes, 0);
  });
}

TEST(Fsdp, GathersAndReducesInTheDtypesAskedFor) {
  on_ranks(2, [](ProcessGroup& world) {
    const auto sent_by_a_step = [&](const sg::dist::MixedPrecision& precision) {
      const FSDP model(make_stack(2, 32), world, {.mixed_precision = precision});
      world.barrier();
      const std::int64_t before = world.stats().bytes_sent;
      model(input_of(world.rank(), 32)).sum().backward();
      world.barrier();
      const std::int64_t sent = world.stats().bytes_sent - before;
      EXPECT_EQ(model->scale.dtype(), precision.param_dtype.value_or(sg::float32));
      EXPECT_EQ(model->scale.grad().dtype(), sg::float32);
      return std::pair(sent, after_a_step(*model));
    };
    constexpr std::int64_t block = 32 * 32 + 32;
    const auto [full, expected] = sent_by_a_step({});
    const auto [gathered_low, state] = sent_by_a_step({.param_dtype = sg::bfloat16});
    EXPECT_EQ(full - gathered_low, 4 * block + 32);
    expect_same_state(state, expected, 0.03);
    const auto [reduced_low, rounded] = sent_by_a_step({.reduce_dtype = sg::bfloat16});
    EXPECT_EQ(full - reduced_low, 2 * block + 32);
    expect_same_state(rounded, expected, 0.03);
  });
}

TEST(Fsdp, ClipsByTheGlobalNormAndSkipsAnOverflowOnEveryRank) {
  on_ranks(3, [](ProcessGroup& world) {
    const FSDP model(sg::nn::make<sg::nn::Embedding>(1, 9),
                     world);  // shards of 8, 1 and 0 elements
    const auto backward = [&](const sg::Tensor& gradient) {
      (model(sg::tensor(0)) * gradient).sum().backward();
    };
    backward(sg::tensor({3, 0, 0, 0, 0, 0, 0, 0, 4}));
    EXPECT_DOUBLE_EQ(sg::optim::clip_grad_norm_(model.parameters(), 1).item(), 5);
    EXPECT_NEAR(model->weight.grad().sum().item(), (std::array{0.6, 0.8, 0.0}.at(world.rank())),
                1e-6);

    sg::optim::Adam optimizer(model.parameters());
    sg::optim::GradScaler scaler({.init_scale = 1024});
    backward(sg::tensor({0, 0, 0, 0, 0, 0, 0, 0, INFINITY}));
    scaler.step(optimizer);
    scaler.update();
    EXPECT_TRUE(scaler.skipped());
    EXPECT_EQ(scaler.get_scale(), 512);
    EXPECT_FALSE(optimizer.state_dict().contains("state.0.step"));
  });
}

TEST(Fsdp, StateDictsMoveBetweenLayouts) {
  const auto train = [](const sg::nn::Handle<Stack>& model, sg::optim::AdamW& optimizer) {
    optimizer.zero_grad();
    plain_step(model, 0, 1);
    optimizer.step();
  };
  const auto plain = make_stack(2, 7);
  sg::optim::AdamW plain_optimizer(plain.parameters(), {.lr = 0.1});
  train(plain, plain_optimizer);
  on_ranks(3, [&](ProcessGroup& world) {
    const FSDP model(make_stack(2, 7), world);
    sg::optim::AdamW optimizer(model.parameters());
    model(input_of(0, 7));  // leaves the root gathered, with weights that are about to be stale
    model->load_state_dict(plain->state_dict());
    optimizer.load_state_dict(plain_optimizer.state_dict());
    expect_same_state(optimizer.state_dict(), plain_optimizer.state_dict(), 0);
    world.barrier();
    if (world.rank() == 0) train(plain, plain_optimizer);
    train(model, optimizer);
    expect_same_state(model->state_dict(), plain->state_dict());
  });
}

TEST(Fsdp, MisuseNamesTheUnit) {
  on_ranks(2, [](ProcessGroup& world) {
    const FSDP model(make_stack(3, 7), world);
    EXPECT_TRUE(fails_with([&] { (*model->blocks)[1]->layer->weight.sum(); },
                           {"FSDP unit blocks.1", "sharded"}));
    EXPECT_TRUE(fails_with([&] { model->forward(input_of(0, 7)); }, {"root FSDP unit"}));
    const sg::Tensor loss = model(input_of(0, 7)).sum();
    sg::nn::init::zeros_((*model->blocks)[2]->layer->weight);
    EXPECT_TRUE(fails_with([&] { loss.backward(); }, {"changed in place"}));
  });
  const auto skip_on_rank_1 = [](ProcessGroup& world) {
    const FSDP model(make_stack(3, 7), world);
    if (world.rank() == 1) model->route = {0, 2};
    plain_step(model, 0, 1);
  };
  EXPECT_TRUE(fails_with([&] { on_ranks(2, skip_on_rank_1); },
                         {"rank 1: ", "FSDP unit blocks.1", "FSDP unit blocks.2"}));
}

}  // namespace
