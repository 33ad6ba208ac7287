// An exact run has the same bits on any layout. SHARDGRAD_RANDOM_MODELS sets how many models are
// drawn, and a failure names its seed.

#include <fmt/core.h>

#include <cstdlib>
#include <iostream>

#include "distributed/models.h"
#include "distributed/random_models.h"

namespace {

using namespace support;
using random_models::Dice;
using sg::dist::Batch;
using sg::dist::ProcessGroup;
using sg::training::compute_gradients;
using sg::training::distribute;
using sg::training::Layout;

/// Every number that a run reports, and its weights.
struct Outcome {
  std::vector<double> numbers;
  sg::dist::WeightsHash hash;
};

void expect_same_bits(const Outcome& actual, const Outcome& expected) {
  EXPECT_EQ(actual.numbers, expected.numbers);
  EXPECT_EQ(actual.hash.first_difference(expected.hash), std::nullopt);
  EXPECT_EQ(actual.hash.whole, expected.hash.whole);
}

/// All ranks must have the same outcome.
Outcome on_layout(const Layout& layout, const std::function<Outcome(ProcessGroup&)>& run) {
  std::vector<Outcome> outcomes(layout.ranks);
  sg::dist::spawn([&](ProcessGroup& world) { outcomes[world.rank()] = run(world); },
                  {.ranks = static_cast<int>(layout.ranks),
                   .threads = static_cast<int>(std::max<std::int64_t>(layout.threads, 1)),
                   .timeout_seconds = 60});
  for (const Outcome& outcome : outcomes) expect_same_bits(outcome, outcomes[0]);
  return outcomes[0];
}

/// One epoch with clipping, and a validation on the same data.
Outcome train(const sg::training::DistributedModel& model, sg::optim::Optimizer& optimizer,
              const sg::dist::Dataset& data, const sg::training::LossFunction& loss,
              std::int64_t batch_size) {
  const sg::dist::DataLoaderOptions loading{
      .global_batch = batch_size, .shuffle = true, .microbatch = model.layout().microbatch};
  Outcome outcome;
  for (const Batch& batch : sg::dist::DataLoader(data, model.data_group(), loading)) {
    outcome.numbers.push_back(compute_gradients(model, batch, loss).mean);
    outcome.numbers.push_back(sg::optim::clip_grad_norm_(optimizer.parameters(), 0.3).item());
    optimizer.step();
  }
  sg::training::Evaluation evaluation(model, loss);
  for (const Batch& batch : sg::dist::DataLoader(data, model.data_group(), loading))
    evaluation.add(batch);
  outcome.numbers.push_back(evaluation.scores().at("val_loss"));
  outcome.hash = sg::dist::weights_hash(model.module());
  return outcome;
}

// Models and layouts that are drawn at random.

/// What an exact run's bits may depend on.
struct Experiment {
  explicit Experiment(unsigned seed) : seed(seed), dice(~seed) {}

  unsigned seed;
  Dice dice;
  int tp = dice.one_in(3) ? 2 + dice.below(2) : 1;
  bool may_have_stages = !dice.one_in(3);
  std::string precision = dice.one_in(3) ? "bf16" : "fp32";
  int microbatch = 1 + dice.below(3);
  int batch = 4 + dice.below(6);
  int optimizer = dice.below(3);
  bool masked = dice.one_in(2);

  Layout draw_layout() {
    Layout layout{.tp = tp, .precision = precision, .exact = true, .microbatch = microbatch};
    layout.pp = may_have_stages ? 1 + dice.below(2) : 1;
    const int copies = 1 + dice.below(tp * layout.pp > 2 ? 2 : 6);
    layout.ranks = copies * tp * layout.pp;
    layout.strategy = std::array{"ddp", "zero1", "zero2", "fsdp", "hsdp"}[dice.below(5)];
    if (layout.strategy == "hsdp") layout.shard_size = copies % 2 == 0 ? copies / 2 : 1;
    layout.schedule = dice.one_in(2) ? "gpipe" : "1f1b";
    layout.bucket_mb = dice.one_in(2) ? 1e-3 : 25;
    return layout;
  }

  std::unique_ptr<sg::optim::Optimizer> optimizer_for(const sg::nn::Module& model) const {
    using namespace sg::optim;
    if (optimizer == 0)
      return std::make_unique<SGD>(model.parameters(), SGDOptions{.lr = 0.1, .momentum = 0.5});
    if (optimizer == 1) return std::make_unique<AdamW>(model.parameters());
    std::array<std::vector<sg::Tensor>, 2> others_and_matrices;
    for (const sg::Tensor& parameter : model.parameters())
      others_and_matrices[parameter.dim() == 2 ? 1 : 0].push_back(parameter);
    auto muon = std::make_unique<Muon>(others_and_matrices[1], MuonOptions{.lr = 0.02});
    muon->add_adamw_group(others_and_matrices[0], {});
    return muon;
  }

  Outcome run(const Layout& layout, bool recompute) const {
    using random_models::Model;
    const sg::Tensor ids = (3.4 + 3.4 * sg::sin(sg::arange(17 * (random_models::positions + 1))))
                               .to(sg::int64)
                               .view({17, -1});
    const sg::Tensor next = ids.slice(1, 1);
    const sg::dist::Dataset data(ids.slice(1, 0, -1),
                                 masked ? sg::masked_fill(next, next < 2, -100) : next);
    return on_layout(layout, [&](ProcessGroup& world) {
      sg::manual_seed(seed);
      auto plain = sg::nn::make<Model>(seed, tp, !may_have_stages);
      plain->recompute = recompute;
      const auto model =
          distribute(layout, world, [&] { return plain; },
                     {.tensor = plain->tensor_plan,
                      .pipeline = {.before = {"tokens"}, .blocks = "blocks", .after = {"head"}}});
      const auto loss = [&](const Batch& part) -> sg::training::Mean {
        sg::Tensor mean = model(part.inputs, part.targets);
        if (!masked) return mean;
        const sg::Tensor count = (part.targets >= 0).sum();
        return sg::training::Total{mean * count, count};
      };
      return train(model, *optimizer_for(model.module()), data, loss, batch);
    });
  }
};

std::string text_of(const Layout& layout) {
  return fmt::format("{} on {} ranks, tp {}, pp {} with {}, shards of {}, {}", layout.strategy,
                     layout.ranks, layout.tp, layout.pp, layout.schedule, layout.shard_size,
                     layout.precision);
}

TEST(Exact, RandomModelsHaveOneHashOnPairsOfLayouts) {
  const char* asked = std::getenv("SHARDGRAD_RANDOM_MODELS");
  const unsigned count = asked != nullptr ? std::stoul(asked) : 24;
  std::set<std::string> hashes;
  for (unsigned seed = 0; seed < count; ++seed) {
    Experiment experiment(seed);
    const Layout one = experiment.draw_layout();
    const Layout other = experiment.draw_layout();
    SCOPED_TRACE(fmt::format("seed {}: {} against {}", seed, text_of(one), text_of(other)));
    try {
      const Outcome expected = experiment.run(one, false);
      expect_same_bits(experiment.run(other, experiment.dice.one_in(2)), expected);
      hashes.insert(expected.hash.whole);
    } catch (const sg::Error& error) {
      EXPECT_GT(experiment.tp, 1) << error.what();
      EXPECT_THAT(error.what(), testing::ContainsRegex("^[a-z_0-9]+: cannot .*make_whole"));
    }
  }
  std::cout << fmt::format("{} of {} models ran, each to a hash of its own\n", hashes.size(),
                           count);
  EXPECT_GT(hashes.size(), 0.8 * count);
}

// Particular models.

Layout exact(const std::string& strategy, std::int64_t ranks, std::int64_t threads = 1) {
  return {.strategy = strategy,
          .ranks = ranks,
          .shard_size = strategy == "hsdp" ? 2 : 0,
          .threads = threads,
          .exact = true,
          .microbatch = 2};
}

sg::dist::Dataset waves(const sg::Shape& shape) {
  return {sg::sin(sg::arange(shape.numel())).view(shape), sg::zeros({shape[0]})};
}

/// `loss(model, inputs)` on one rank, and on each of the layouts.
void expect_one_hash(const auto& make, const auto& loss, const sg::Shape& shape,
                     const std::vector<Layout>& layouts) {
  const auto run = [&](const Layout& layout) {
    return on_layout(layout, [&](ProcessGroup& world) {
      const auto model = distribute(layout, world, make);
      sg::optim::AdamW optimizer(model.parameters());
      return train(
          model, optimizer, waves(shape),
          [&](const Batch& part) { return loss(model, part.inputs); }, 7);
    });
  };
  const Outcome expected = run(exact("single", 1));
  for (const Layout& layout : layouts) {
    SCOPED_TRACE(text_of(layout));
    expect_same_bits(run(layout), expected);
  }
}

const auto mean_square = [](const auto& model, const sg::Tensor& x) {
  return sg::pow(model(x), 2).mean();
};
const auto small_stack = [] { return make_stack(3, 5); };
const std::vector<Layout> sharded_or_not{exact("ddp", 3), exact("fsdp", 3), exact("zero1", 2),
                                         exact("hsdp", 6)};

TEST(Exact, AddsTheMicrobatchesInTheirOrder) {
  const sg::dist::Dataset data = waves({7, 5});
  const sg::Tensor x = sg::sin(sg::arange(35)).view({7, 5});
  std::vector<sg::Tensor> expected;
  on_ranks(1, [&](ProcessGroup& world) {
    const auto same_kernels = distribute(exact("single", 1), world, small_stack);
    const auto plain = small_stack();
    for (const sg::Tensor& parameter : plain->parameters())
      expected.push_back(sg::zeros_like(parameter));
    for (const sg::Tensor& part : x.split(2)) {
      const std::vector<sg::Tensor> grads =
          sg::autograd::grad({mean_square(plain, part) * (static_cast<double>(part.size(0)) / 7)},
                             plain->parameters());
      for (std::size_t i = 0; i < grads.size(); ++i) expected[i] += grads[i];
    }
  });
  for (const Layout& layout : sharded_or_not) {
    on_ranks(static_cast<int>(layout.ranks), [&](ProcessGroup& world) {
      const auto model = distribute(layout, world, small_stack);
      sg::dist::DataLoader loader(data, model.data_group(), {.global_batch = 7, .microbatch = 2});
      compute_gradients(model, *loader.begin(),
                        [&](const Batch& part) { return mean_square(model, part.inputs); });
      double squares = 0;
      for (std::size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(identical(model.parameters()[i].grad().full_tensor(), expected[i]))
            << text_of(layout);
        for (const double value : expected[i].to_vector<double>()) squares += value * value;
      }
      EXPECT_NEAR(sg::optim::grad_norm(model.parameters()).item() / std::sqrt(squares), 1, 1e-7);
    });
  }
}

TEST(Exact, HoldsForBlocksAndModelsThatRunTwice) {
  const auto make = [] {
    auto stack = small_stack();
    stack->route = {0, 1, 0, 1};
    return stack;
  };
  const auto twice = [](const auto& model, const sg::Tensor& x) {
    const sg::Tensor first = model(x);
    return (first * model(sg::cos(x))).mean();
  };
  expect_one_hash(make, twice, {14, 5}, sharded_or_not);
}

TEST(Exact, HoldsForParametersThatOnlySomeMicrobatchesUse) {
  struct Branching : sg::nn::Module {
    sg::Tensor forward(const sg::Tensor& x) const {
      return (x[0][0].item() > 0.8 ? rare : usual)(x);
    }
    sg::nn::Handle<Block> usual = add<Block>("usual", 5);
    sg::nn::Handle<Block> rare = add<Block>("rare", 5);
    sg::nn::Handle<Block> never = add<Block>("never", 5);
  };
  const auto make = [] {
    sg::manual_seed(1);
    return sg::nn::make<Branching>();
  };
  expect_one_hash(make, mean_square, {42, 5}, sharded_or_not);
}

TEST(Exact, RunsHooksOnceOnTheWholeGradient) {
  const auto make = [] {
    auto stack = small_stack();
    stack->scale.register_post_accumulate_grad_hook(
        [&scale = stack->scale] { scale.grad().clamp_(-0.05, 0.05); });
    return stack;
  };
  expect_one_hash(make, mean_square, {14, 5}, sharded_or_not);
}

TEST(Exact, HoldsOnAnyNumberOfThreads) {
  // A deep and narrow weight's gradient, as here, is what oneDNN divides among its threads.
  expect_one_hash([] { return make_stack(1, 96); }, mean_square, {7, 2500, 96},
                  {exact("single", 1, 2), exact("single", 1, 7), exact("fsdp", 2, 3)});
  const auto convolution = [] {
    sg::manual_seed(1);
    return sg::nn::make<sg::nn::Conv2d>(16, 16, 3);
  };
  expect_one_hash(convolution, mean_square, {7, 16, 24, 24},
                  {exact("single", 1, 2), exact("ddp", 2, 5)});
}

TEST(Exact, StartsAfreshAfterAStepThatThrew) {
  for (const Layout& layout : sharded_or_not) {
    const auto run = [&](bool interrupted) {
      return on_layout(layout, [&](ProcessGroup& world) {
        const auto model = distribute(layout, world, small_stack);
        sg::optim::AdamW optimizer(model.parameters());
        const auto loss = [&](const Batch& part) { return mean_square(model, part.inputs); };
        int calls = 0;
        const auto failing = [&](const Batch& part) {
          if (++calls == 2) throw sg::Error("the second microbatch fails");
          return loss(part);
        };
        sg::dist::DataLoader loader(waves({30, 5}), world, {.global_batch = 30, .microbatch = 2});
        if (interrupted) {
          EXPECT_THROW(compute_gradients(model, *loader.begin(), failing), sg::Error);
        }
        return train(model, optimizer, waves({14, 5}), loss, 7);
      });
    };
    expect_same_bits(run(true), run(false));
  }
}

// What would break it.

/// One step of `loss(model, inputs)` under each strategy fails with these words.
void expect_refusal(const auto& make, const auto& loss, std::string_view words) {
  for (const Layout& layout : {exact("single", 1), exact("ddp", 2), exact("fsdp", 2)}) {
    const auto step = [&](ProcessGroup& world) {
      const auto model = distribute(layout, world, make);
      sg::dist::DataLoader loader(waves({8, 5}), world, {.global_batch = 8, .microbatch = 2});
      compute_gradients(model, *loader.begin(),
                        [&](const Batch& part) { return loss(model, part.inputs); });
    };
    EXPECT_TRUE(
        fails_with([&] { on_ranks(static_cast<int>(layout.ranks), step); }, {"--exact", words}))
        << text_of(layout);
  }
}

TEST(Exact, RefusesStatisticsOverTheBatch) {
  expect_refusal([] { return sg::nn::make<sg::nn::BatchNorm1d>(5); }, mean_square, "BatchNorm");
  struct Tracking : sg::nn::Module {
    sg::Tensor forward(const sg::Tensor& x) const {
      seen.add_(x.mean());
      return block(x);
    }
    sg::nn::Handle<Block> block = add<Block>("block", 5);
    sg::Tensor& seen = add_buffer("seen", sg::zeros({}));
  };
  expect_refusal([] { return sg::nn::make<Tracking>(); }, mean_square, "buffer 'seen'");
}

TEST(Exact, RefusesABackwardOfTheProgramsOwn) {
  const auto own = [](const auto& model, const sg::Tensor& x) {
    mean_square(model, x).backward();
    return mean_square(model, x);
  };
  expect_refusal(small_stack, own, "only compute_gradients");
  const auto inner = [](const auto& model, const sg::Tensor& x) {
    sg::autograd::Op op("recompute", {sg::zeros({}, {.requires_grad = true})});
    return op.finish(sg::zeros({}), [&model, x](sg::autograd::Backward& /*back*/) {
      const sg::EnableGrad recording;
      mean_square(model, x).backward();
    });
  };
  expect_refusal(small_stack, inner, "inside the backward");
}

TEST(Exact, RefusesALoopThatDividesOrAveragesInAnotherWay) {
  on_ranks(1, [](ProcessGroup& world) {
    const auto model = distribute(exact("single", 1), world, small_stack);
    const auto loss = [&](const Batch& part) { return mean_square(model, part.inputs); };
    sg::dist::DataLoader uncut(waves({8, 5}), world, {.global_batch = 8});
    EXPECT_TRUE(fails_with([&] { compute_gradients(model, *uncut.begin(), loss); },
                           {"microbatch is 0", "the layout's, 2"}));
    EXPECT_TRUE(fails_with([&] { model.step([](std::int64_t) { return sg::Tensor(); }); },
                           {"compute_gradients"}));
    sg::dist::DataLoader cut(waves({8, 5}), world, {.global_batch = 8, .microbatch = 2});
    EXPECT_TRUE(fails_with([&] { (*cut.begin()).unpack<2>(); }, {"microbatches()"}));
    EXPECT_TRUE(fails_with(
        [&] { sg::dist::DDP(model, world, {.comm_hook = sg::dist::bf16_compress_hook}); },
        {"--exact", "hook"}));
  });
}

// The hash.

TEST(WeightsHash, IsTheSameUnderAnyShardingAndGathersNothing) {
  const auto make = [] {
    sg::manual_seed(1);
    return sg::nn::make<random_models::Model>(4, 2, false);
  };
  const sg::dist::WeightsHash expected = sg::dist::weights_hash(*make());
  for (const Layout& layout : {Layout{.strategy = "fsdp", .ranks = 5},
                               Layout{.strategy = "zero1", .ranks = 8, .tp = 2, .pp = 2},
                               Layout{.strategy = "hsdp", .ranks = 4, .shard_size = 2}}) {
    on_ranks(static_cast<int>(layout.ranks), [&](ProcessGroup& world) {
      const auto model =
          distribute(layout, world, make,
                     {.tensor = make()->tensor_plan,
                      .pipeline = {.before = {"tokens"}, .blocks = "blocks", .after = {"head"}}});
      const std::int64_t gathers = world.stats().all_gathers;
      EXPECT_EQ(sg::dist::weights_hash(model.module()), expected) << text_of(layout);
      EXPECT_EQ(world.stats().all_gathers, gathers);
    });
  }
}

TEST(WeightsHash, NamesTheFirstTensorWithAnotherBitOrOrder) {
  const auto model = small_stack();
  const sg::dist::WeightsHash before = sg::dist::weights_hash(*model);
  EXPECT_EQ(before.first_difference(sg::dist::weights_hash(*small_stack())), std::nullopt);
  const auto longer = small_stack();
  longer->blocks->append(sg::nn::make<Block>(5));
  EXPECT_EQ(before.first_difference(sg::dist::weights_hash(*longer)), "blocks.3.layer.weight");

  auto* last = (*model->blocks)[2]->layer->bias.data_ptr<float>();
  *last = std::nextafter(*last, 1.0F);
  EXPECT_EQ(before.first_difference(sg::dist::weights_hash(*model)), "blocks.2.layer.bias");
  auto* middle = (*model->blocks)[1]->layer->weight.data_ptr<float>();
  std::swap(middle[0], middle[1]);
  EXPECT_EQ(before.first_difference(sg::dist::weights_hash(*model)), "blocks.1.layer.weight");
  EXPECT_NE(before.whole, sg::dist::weights_hash(*model).whole);
}

}  // namespace
