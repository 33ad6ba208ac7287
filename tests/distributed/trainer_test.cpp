#include <csignal>
#include <nlohmann/json.hpp>

#include "distributed/models.h"
#include "support/process.h"

namespace {

using namespace support;
using namespace sg::training;
namespace fs = std::filesystem;
namespace nn = sg::nn;
using sg::Tensor;
using sg::dist::Batch;
using sg::dist::ProcessGroup;
using testing::ElementsAre;

constexpr std::int64_t ignored = -100;

struct Pair : nn::Module {
  Tensor forward(const Tensor& x) const { return x + down(sg::tanh(up(x))); }

  nn::Handle<nn::Linear> up = add<nn::Linear>("up", 6, 8);
  nn::Handle<nn::Linear> down = add<nn::Linear>("down", 8, 6);
};

/// Logits [samples, positions, 5] for [samples, positions, 6].
struct Tagger : nn::Module {
  explicit Tagger(double dropout = 0) : drop(add<nn::Dropout>("drop", dropout)) {}

  Tensor forward(const sg::dist::Stage& stage, Tensor x) const {
    for (std::int64_t i = 0; i < blocks->size(); ++i) {
      if (stage.has(i)) x = (*blocks)[i](x);
    }
    return stage.last ? head(drop(x)) : x;
  }
  static sg::dist::TensorPlan tensor_plan() {
    using enum sg::dist::TensorSplit;
    return {{"blocks.*.up", columns}, {"blocks.*.down", rows}};
  }
  static sg::dist::PipelinePlan pipeline_plan() { return {.blocks = "blocks", .after = {"head"}}; }

  nn::Handle<nn::Dropout> drop;
  nn::Handle<nn::ModuleList<Pair>> blocks = add<nn::ModuleList<Pair>>("blocks", 2);
  nn::Handle<nn::Linear> head = add<nn::Linear>("head", 6, 5);
};

Tensor features() { return sg::sin(sg::arange(7 * 4 * 6).view({7, 4, 6})); }

/// The samples have from none to all of their targets masked.
Tensor tags() {
  constexpr std::int64_t x = ignored;
  return sg::tensor({{0L, 1L, 2L, 3L},
                     {x, x, x, x},
                     {4L, x, x, x},
                     {2L, 2L, x, 1L},
                     {x, x, 0L, 3L},
                     {x, x, x, x},
                     {1L, 4L, 4L, 0L}});
}

Total token_loss(const Tensor& logits, const Tensor& targets) {
  return {.sum = sg::cross_entropy(logits.flatten(0, 1), targets.flatten(),
                                   {.reduction = sg::Reduction::sum}),
          .count = (targets != ignored).sum()};
}

Task tagging(const Distributed<Tagger>& model, std::int64_t steps) {
  return {.data = {features(), tags()},
          .validation = {features(), tags()},
          .loss = [model](const Batch& b) { return token_loss(model(b.inputs / 2), b.targets); },
          .metrics = [model](const Batch& b) -> Metrics {
            const Tensor right = sg::argmax(model(b.inputs / 2), -1) == b.targets;
            return {{"accuracy", Total{right.sum(), (b.targets != ignored).sum()}},
                    {"first", b.inputs.select(1, 0).mean()}};
          },
          .steps = steps,
          .shuffle = false};
}

/// Unlike `Settings::run`, it lets an error reach the test.
void launch(Settings settings, const std::function<void(const Settings&, ProcessGroup&)>& body) {
  settings.layout.device = "cpu";
  const std::int64_t ranks = settings.layout.strategy == "dp" ? 1 : settings.layout.ranks;
  on_ranks(std::max(static_cast<int>(ranks), 1), [&](ProcessGroup& world) {
    sg::manual_seed(3);
    body(settings, world);
  });
}

TEST(Trainer, MaskedTokensCountExactlyOnEveryLayout) {
  // The answer, from a plain loop over batches of 5 and 2 samples.
  sg::manual_seed(3);
  const auto plain = nn::make<Tagger>();
  sg::optim::SGD sgd(plain.parameters(), {.lr = 0.5});
  const auto logits = [&](const Tensor& x) {
    return plain(sg::dist::Stage(), x / 2).flatten(0, 1);
  };
  std::vector<double> losses;
  std::vector<double> norms;
  for (const std::int64_t first : {0, 5, 0}) {
    sgd.zero_grad();
    const Tensor loss = sg::cross_entropy(logits(features().slice(0, first, first + 5)),
                                          tags().slice(0, first, first + 5).flatten());
    loss.backward();
    losses.push_back(loss.item());
    norms.push_back(sg::optim::clip_grad_norm_(plain.parameters(), 0.9).item());
    sgd.step();
  }
  const Tensor right = sg::argmax(logits(features()), -1) == tags().flatten();
  const Scores expected{
      {"val_loss", sg::cross_entropy(logits(features()), tags().flatten()).item()},
      {"accuracy", right.sum().item() / 14},
      {"first", features().select(1, 0).mean().item()}};

  for (const Layout& layout :
       std::vector<Layout>{{},
                           {.accumulate = 7},
                           {.strategy = "dp", .ranks = 2, .accumulate = 2},
                           {.strategy = "ddp", .ranks = 3},
                           {.strategy = "zero1", .ranks = 2, .accumulate = 2},
                           {.strategy = "fsdp", .ranks = 6, .accumulate = 2},
                           {.strategy = "hsdp", .ranks = 4, .shard_size = 2},
                           {.ranks = 2, .pp = 2, .accumulate = 3, .schedule = "gpipe"},
                           {.strategy = "zero2", .ranks = 8, .tp = 2, .pp = 2, .accumulate = 2}}) {
    launch({.batch = 5, .layout = layout}, [&](const Settings& settings, ProcessGroup& world) {
      SCOPED_TRACE(layout.describe(world));
      const auto model = distribute<Tagger>(settings.layout, world);
      sg::optim::SGD optimizer(model.parameters(), {.lr = 0.5});
      Task task = tagging(model, 3);
      task.clip = 0.9;
      std::int64_t steps = 0;
      task.after_step = [&](const StepRecord& record) {
        EXPECT_NEAR(record.loss, losses.at(steps), 1e-5);
        EXPECT_NEAR(record.grad_norm, norms.at(steps), 1e-5);
        EXPECT_EQ(record.step, ++steps);
      };
      const Scores scores = Trainer(model, optimizer, settings, task).fit().value();
      EXPECT_EQ(steps, 3);
      for (const auto& [name, value] : expected) EXPECT_NEAR(scores.at(name), value, 1e-5) << name;
      expect_same_state(model->state_dict(), plain->state_dict());
    });
  }
}

TEST(Trainer, ABatchThatCountsNothingHasNoLossAndNoGradient) {
  launch({.layout = {.ranks = 2}}, [](const Settings& settings, ProcessGroup& world) {
    const auto model = distribute<Tagger>(settings.layout, world);
    sg::dist::DataLoader loader({features(), sg::full({7, 4}, ignored)}, world,
                                {.global_batch = 7});
    for (const Batch& batch : loader) {
      EXPECT_EQ(compute_gradients(model, batch, tagging(model, 0).loss).mean, 0);
      EXPECT_EQ(sg::optim::grad_norm(model.parameters()).item(), 0);
    }
  });
}

TEST(Trainer, ALossOverSplitFeaturesIsReportedWhole) {
  const auto losses = [](const Layout& layout) {
    std::vector<double> seen;
    launch({.batch = 4, .layout = layout}, [&](const Settings& settings, ProcessGroup& world) {
      const auto model =
          distribute(settings.layout, world,
                     [] { return nn::make<nn::Sequential>(nn::make<nn::Linear>(6, 8)); },
                     {.tensor = {{"0", sg::dist::TensorSplit::columns}}});
      sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
      const sg::dist::Dataset data{features(), tags(), (tags() != ignored).unsqueeze(2)};
      const auto loss = [&](const Batch& batch) {
        const sg::Tensor y = model(batch[0]) * batch[2];
        return Total{(y * y).sum(), (y != 0).sum()};
      };
      std::vector<double> own;
      Trainer trainer(model, optimizer, settings,
                      {.data = data,
                       .validation = data,
                       .loss = loss,
                       .steps = 3,
                       .after_step = [&](const StepRecord& step) { own.push_back(step.loss); }});
      const double last = trainer.fit()->at("val_loss");
      own.push_back(last);
      if (world.rank() == 0) seen = own;
    });
    return seen;
  };
  EXPECT_THAT(losses({.ranks = 2, .tp = 2}),
              testing::Pointwise(testing::DoubleNear(1e-6), losses({})));
}

TEST(Trainer, WarnsOfIgnoredTargetsThatTheLossDoesNotCount) {
  for (const bool counted : {false, true}) {
    testing::internal::CaptureStderr();
    launch({}, [&](const Settings& settings, ProcessGroup& world) {
      const auto model = distribute<Tagger>(settings.layout, world);
      sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
      Task task = tagging(model, 1);
      if (!counted)
        task.loss = [&](const Batch& b) {
          return sg::cross_entropy(model(b.inputs).transpose(1, 2), b.targets);
        };
      Trainer(model, optimizer, settings, task).fit();
    });
    EXPECT_EQ(testing::internal::GetCapturedStderr().find("Total") == std::string::npos, counted);
  }
}

class TrainerFiles : public testing::Test {
 protected:
  std::vector<std::string> saved() const {
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(settings.save)) {
      const std::string name = entry.path().filename();
      names.push_back(name.substr(name.rfind('-') + 1));
    }
    std::ranges::sort(names);
    return names;
  }

  TemporaryFolder folder;
  Settings settings{
      .batch = 3, .log = folder / "log", .save = folder / "run", .resume = folder / "run"};
};

TEST_F(TrainerFiles, TheBestCheckpointOutlivesPruningAndResuming) {
  settings.eval_every = settings.save_every = settings.keep = 1;
  const std::vector<double> quality{0, 5, 7, 6, 7, 2, 9, 1};
  const auto run_until = [&](std::int64_t last, std::int64_t ranks) {
    settings.stop_after = last;
    settings.layout.ranks = ranks;
    launch(settings, [&](const Settings& own, ProcessGroup& world) {
      const auto model = distribute<Tagger>(own.layout, world);
      sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
      std::int64_t step = 0;
      Task task = tagging(model, 7);
      task.after_step = [&](const StepRecord& record) { step = record.step; };
      task.metrics = [&](const Batch&) { return Metrics{{"quality", sg::tensor(quality[step])}}; };
      task.best_by = "quality";
      task.higher_is_better = true;
      Trainer(model, optimizer, own, task).fit();
    });
  };
  run_until(3, 2);
  EXPECT_THAT(saved(), ElementsAre("2", "3", "best"));
  run_until(5, 3);
  EXPECT_THAT(saved(), ElementsAre("2", "5", "best"));
  run_until(7, 1);
  EXPECT_THAT(saved(), ElementsAre("6", "7", "best"));
  EXPECT_EQ(fs::read_symlink(folder / "run/best"), "checkpoint-000006-step-6");

  const std::vector<nlohmann::json> log = read_log(settings.log);
  ASSERT_EQ(log.size(), 2 * 7 + 1);
  for (int step = 1; step <= 7; ++step) {
    EXPECT_EQ(log[2 * step - 1]["step"], step);
    EXPECT_EQ(log[2 * step - 1]["quality"], quality[step]);
  }
  EXPECT_EQ(log.back()["val_loss"], log[13]["val_loss"]);
}

/// A user's own state.
struct LossSum {
  sg::StateDict state_dict() const { return {{"sum", sg::tensor(sum, {.dtype = sg::float64})}}; }
  void load_state_dict(const sg::StateDict& state) { sum = state.at("sum").item(); }

  double sum = 0;
};

TEST_F(TrainerFiles, OwnStateAndChangedRatesResumeAndValidationChangesNothing) {
  const auto train = [](const Settings& chosen) {
    std::vector<double> rates;
    LossSum losses;
    launch(chosen, [&](const Settings& own, ProcessGroup& world) {
      const auto model = distribute<Tagger>(own.layout, world, 0.3);
      sg::optim::AdamW optimizer(model.parameters(), {.lr = 0.06});
      Task task = tagging(model, 6);
      task.schedule = sg::optim::warmup_linear(6, 6);
      task.after_step = [&](const StepRecord& record) {
        rates.push_back(record.lr);
        losses.sum += record.loss;
        if (record.step == 2) optimizer.param_group().settings["lr"] /= 10;
      };
      Trainer trainer(model, optimizer, own, task);
      trainer.checkpoints().add("losses", losses);
      trainer.fit();
    });
    return std::pair(rates, losses.sum);
  };
  const auto [rates, sum] = train({.batch = 3});
  EXPECT_THAT(rates, testing::Pointwise(testing::DoubleNear(1e-12),
                                        {0.01, 0.02, 0.003, 0.004, 0.005, 0.006}));
  settings.eval_every = 1;
  settings.stop_after = 4;
  train(settings);
  settings.stop_after = 0;
  EXPECT_EQ(train(settings), std::pair(std::vector{rates[4], rates[5]}, sum));
}

TEST_F(TrainerFiles, APlateauSchedulerResumesOnOtherRanks) {
  settings.eval_every = 1;
  std::vector<double> rates;
  for (const std::int64_t last : {2, 4, 6}) {
    settings.stop_after = last;
    settings.layout.ranks = last / 2;
    launch(settings, [&](const Settings& own, ProcessGroup& world) {
      const auto model = distribute<Tagger>(own.layout, world);
      sg::optim::SGD optimizer(model.parameters(), {.lr = 0.5});
      sg::optim::ReduceLROnPlateau plateau(optimizer, {.factor = 0.5, .patience = 1});
      Task task = tagging(model, 6);
      task.after_step = [&](const StepRecord& record) {
        if (world.rank() == 0) rates.push_back(record.lr);
      };
      task.after_validation = [&](std::int64_t /*step*/, const Scores& /*scores*/) {
        plateau.step(1);
      };
      Trainer trainer(model, optimizer, own, task);
      trainer.checkpoints().add("plateau", plateau);
      trainer.fit();
    });
  }
  EXPECT_THAT(rates, ElementsAre(0.5, 0.5, 0.5, 0.25, 0.25, 0.125));
}

TEST_F(TrainerFiles, OneRankCanStopAPlainModelWhoseModesSurviveValidation) {
  settings.layout = {.strategy = "fsdp", .ranks = 3};
  settings.eval_every = 1;
  launch(settings, [](const Settings& own, ProcessGroup& world) {
    const auto model = distribute(own.layout, world, [] {
      return nn::make<nn::Sequential>(nn::make<Pair>(), nn::make<Pair>());
    });
    (*model)[0].eval();
    sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
    Trainer trainer(model, optimizer, own,
                    {.data = {features(), features()},
                     .validation = {features(), features()},
                     .loss =
                         [&](const Batch& batch) {
                           EXPECT_EQ((*model)[1].training(), sg::is_grad_enabled());
                           EXPECT_FALSE((*model)[0].training());
                           return sg::mse_loss(model(batch.inputs), batch.targets);
                         },
                     .epochs = 100,
                     .after_validation =
                         [&](std::int64_t step, const Scores& /*scores*/) {
                           if (step == 2 && world.rank() == 1) trainer.stop();
                         }});
    EXPECT_TRUE(trainer.fit());
  });
  EXPECT_THAT(saved(), ElementsAre("1", "2", "best"));
}

// In a process of its own, since a signal is never forgotten.
TEST(StopSignalsDeathTest, ASignalThatARankRaisesCounts) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto raise_and_ask = [] {
    std::signal(SIGUSR1, SIG_DFL);
    const StopSignals signals;
    const bool before = StopSignals::received();
    std::raise(SIGUSR1);
    std::_Exit(!before && StopSignals::received() ? 0 : 1);
  };
  EXPECT_EXIT(raise_and_ask(), testing::ExitedWithCode(0), "");
}

TEST(Trainer, RefusesWhatItCouldNotTrainRightly) {
  const auto refused = [](const Settings& settings, const auto& change, std::string_view reason) {
    const auto body = [&](const Settings& own, ProcessGroup& world) {
      const auto model = distribute<Tagger>(own.layout, world);
      sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
      Task task = tagging(model, 1);
      change(model, optimizer, task);
      Trainer(model, optimizer, own, task).fit();
    };
    return fails_with([&] { launch(settings, body); }, {reason});
  };
  const auto as_it_is = [](auto&&...) {};
  EXPECT_TRUE(refused({.layout = {.strategy = "zero3"}}, as_it_is, "hsdp, got 'zero3'"));
  EXPECT_TRUE(refused({.layout = {.tp = 0}}, as_it_is, "tp must be from 1"));
  EXPECT_TRUE(refused({}, [](auto&, auto&, Task& task) { task.epochs = 1; }, "steps or epochs"));
  EXPECT_TRUE(refused(
      {.eval_every = 1},
      [](auto&, auto&, Task& task) { task.validation = {sg::zeros({0}), sg::zeros({0})}; },
      "needs validation samples"));
  EXPECT_TRUE(refused(
      {},
      [](auto&, sg::optim::SGD& optimizer, Task&) {
        optimizer.add_param_group({sg::ones({3}, {.requires_grad = true})}, {.lr = 1});
      },
      "[3] that is not part of the model"));
  EXPECT_TRUE(refused(
      {},
      [](auto& model, auto&, Task& task) {
        task.loss = [&](const Batch& batch) { return model(batch.inputs); };
      },
      "must be one number"));
  EXPECT_TRUE(refused(
      {.layout = {.ranks = 2, .pp = 2}},
      [](auto& model, auto&, Task& task) {
        task.loss = [&](const Batch& b) { return sg::mse_loss(model(b.inputs), model(b.inputs)); };
      },
      "only once"));
  EXPECT_TRUE(fails_with(
      [] {
        launch({.layout = {.ranks = 2, .tp = 2}}, [](const Settings& own, ProcessGroup& world) {
          distribute<Pair>(own.layout, world);
        });
      },
      {"no plan for --tp"}));
}

struct SummedTagger : Tagger {
  Tensor forward(const Tensor& x, const Tensor& targets) const {
    return token_loss(Tagger::forward({}, x), targets).sum;
  }
};

TEST(Trainer, RefusesASumThatDataParallelHasAveraged) {
  const auto body = [](const Settings& settings, ProcessGroup& world) {
    const auto model = distribute<SummedTagger>(settings.layout, world);
    for (const Batch& batch : sg::dist::DataLoader({features(), tags()}, world, {7})) {
      compute_gradients(model, batch, [&](const Batch& part) {
        return Total{model(part.inputs, part.targets), (part.targets != ignored).sum()};
      });
    }
  };
  EXPECT_TRUE(fails_with([&] { launch({.layout = {.strategy = "dp", .ranks = 2}}, body); },
                         {"--strategy dp", "a value for each sample"}));
}

}  // namespace
