// Runs the examples of docs/recipes.md and docs/testing.md. PAGE_N.inc is a page's Nth.

#include <shardgrad/testing.h>

#include <algorithm>

#include "support/checks.h"

namespace {

namespace training = sg::training;
using sg::Tensor;
using sg::dist::Batch;
using sg::dist::ProcessGroup;
using sg::testing::assert_close;
using sg::testing::check_layouts;
using training::Layout;

#include "recipes_1.inc"
#include "recipes_2.inc"
#include "recipes_3.inc"
#include "recipes_5.inc"
#include "recipes_7.inc"
#include "recipes_8.inc"
#include "recipes_9.inc"
#include "testing_1.inc"

Tensor features() { return sin(sg::arange(44) * 1.7).view({11, 4}); }
Tensor classes() { return sg::tensor({0, 4, 1, 2, 4, 4, 3, 0, 2, 4, 1}); }

constexpr auto classify = [](const auto& model, const Batch& batch) {
  return sg::cross_entropy(model(batch.inputs), batch.targets);
};

const sg::dist::TensorPlan halves{{"body", sg::dist::TensorSplit::columns},
                                  {"head", sg::dist::TensorSplit::rows}};

std::vector<Layout> layouts() {
  return {{.strategy = "ddp", .ranks = 2, .accumulate = 2},
          {.strategy = "zero1", .ranks = 2},
          {.strategy = "fsdp", .ranks = 3}};
}

void on_ranks_of(const Layout& layout, const std::function<void(ProcessGroup&)>& body) {
  EXPECT_EQ(training::Settings{.layout = layout}.run(body), 0) << layout.strategy;
}

/// What `training::distribute<Net>` starts from under `on_ranks_of`.
sg::nn::Handle<Net> plain_net() {
  sg::manual_seed(0);
  return sg::nn::make<Net>();
}

TEST(Recipes, LionFollowsTheSignOfItsMomentum) {
  const Tensor weight = sg::zeros({2}, {.requires_grad = true});
  Lion lion({weight}, 0.5);
  weight.set_grad(sg::tensor({100.0, 100.0}));
  lion.step();
  // The momentum is now 1, and 0.9 of it outweighs a tenth of -8 but not of -10.
  Lion resumed({weight}, 0.125);
  resumed.load_state_dict(lion.state_dict());
  weight.set_grad(sg::tensor({-8.0, -10.0}));
  resumed.step();
  assert_close(weight, sg::tensor({-1.0, 0.0}));
}

TEST(Recipes, LionTrainsAlikeOnEveryLayout) {
  const auto lion = [](const auto& parameters) { return std::make_unique<Lion>(parameters, 0.01); };
  check_layouts(sg::nn::make<Net>, {features(), classes()}, classify, layouts(),
                {.optimizer = lion});
}

TEST(Recipes, OnlyTheNewHeadIsTrained) {
  sg::manual_seed(5);
  const sg::StateDict pretrained = sg::nn::make<Net>()->state_dict();
  const sg::dist::Dataset data(features(), sg::remainder(classes(), 3));
  check_layouts([&] { return for_new_classes(pretrained, 3); }, data, classify, layouts());
  for (const Layout& layout : layouts()) {
    on_ranks_of(layout, [&](ProcessGroup& world) {
#include "recipes_4.inc"
      const sg::StateDict before = sg::snapshot(model->state_dict());
      for (const Batch& batch : sg::dist::DataLoader(data, world, {.global_batch = 6})) {
        training::compute_gradients(model, batch,
                                    [&](const Batch& part) { return classify(model, part); });
        optimizer.step();
      }
      const sg::StateDict after = model->state_dict();
      EXPECT_TRUE(support::identical(after.at("body.weight"), pretrained.at("body.weight")));
      EXPECT_EQ(after.at("head.weight").shape(), sg::Shape({3, 64}));
      EXPECT_TRUE(all(after.at("head.weight") != before.at("head.weight")).item<bool>());
      EXPECT_FALSE(model->body->weight.grad().defined());
    });
  }
}

TEST(Recipes, TheMovingAverageResumesUnderAnotherLayout) {
  const auto plain = plain_net();
  sg::optim::SGD sgd(plain.parameters(), {.lr = 0.5});
  Tensor expected = plain->body->weight.detach().clone();
  for (int step = 0; step < 5; ++step) {
    sgd.zero_grad();
    cross_entropy(plain(features()), classes()).backward();
    sgd.step();
    expected = 0.9 * expected + 0.1 * plain->body->weight.detach();
  }

  const support::TemporaryFolder folder;
  Tensor averaged;
  const auto run = [&](const training::Settings& settings) {
    on_ranks_of(settings.layout, [&](ProcessGroup& world) {
      const auto model = training::distribute<Net>(settings.layout, world);
      sg::optim::SGD optimizer(model.parameters(), {.lr = 0.5});
      training::Task task{.data = {features(), classes()},
                          .loss = [&](const Batch& batch) { return classify(model, batch); },
                          .steps = 5};
#include "recipes_6.inc"
      const Tensor weight = model->body->weight.full_tensor();
      if (world.rank() == 0) averaged = weight.clone();
    });
  };
  run({.batch = 11,
       .layout = {.strategy = "fsdp", .ranks = 3},
       .save = folder.path(),
       .stop_after = 2});
  run({.batch = 11,
       .layout = {.strategy = "zero1", .ranks = 2},
       .save = folder.path(),
       .resume = folder.path()});
  assert_close(averaged, expected);
}

TEST(Recipes, TheMaskedLossIsTheMeanOverAllTokens) {
  const Tensor inputs = features().slice(0, 0, 10).view({5, 2, 4});
  const Tensor targets = sg::tensor({{0, 1}, {2, 3}, {-100, -100}, {4, -100}, {-100, 1}});
  const auto plain = plain_net();
  const Tensor expected = cross_entropy(plain(inputs).flatten(0, 1), targets.flatten());
  expected.backward();
  for (const Layout& layout : layouts()) {
    on_ranks_of(layout, [&](ProcessGroup& world) {
      const auto model = training::distribute<Net>(layout, world);
      const auto loss = [&](const Batch& part) {
        return masked_loss(model(part.inputs), part.targets);
      };
      for (const Batch& batch : sg::dist::DataLoader({inputs, targets}, world, {.global_batch = 5}))
        EXPECT_NEAR(training::compute_gradients(model, batch, loss).mean, expected.item(), 1e-6);
      assert_close(model->body->weight.grad().full_tensor(), plain->body->weight.grad());
    });
  }
}

TEST(Recipes, TheKernelWorksOnSplitFeatures) {
  struct Smooth : Net {
    // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): forward is not virtual
    Tensor forward(const Tensor& x) const { return head(smoothstep(body(x))); }
  };
  check_layouts(sg::nn::make<Smooth>, {features(), classes()}, classify,
                {{.tp = 2}, {.strategy = "fsdp", .ranks = 4, .tp = 2}}, {.plan = {{halves}}});
}

TEST(Recipes, WindowsReachEveryRankOnce) {
  std::vector<float> series{10, 11, 12, 13, 14, 15, 16};
  const sg::dist::Dataset data = windows(sg::from_blob(series.data(), {7}), 2);
  on_ranks_of({.ranks = 2}, [&](ProcessGroup& world) {
    const Tensor seen = sg::zeros({7}, {.dtype = sg::int64});
    for (const Batch& batch : sg::dist::DataLoader(
             data, world, {.global_batch = 3, .shuffle = true, .num_workers = 2})) {
      assert_close(batch.inputs, batch.targets.unsqueeze(1) - sg::tensor({2, 1}));
      seen += sg::one_hot(batch.targets.to(sg::int64) - 10, 7).sum(0);
    }
    world.all_reduce(seen);
    assert_close(seen, sg::tensor({0, 0, 1, 1, 1, 1, 1}));
  });
}

TEST(Recipes, EvaluationCountsEverySampleOnce) {
  const auto plain = plain_net();
  const Tensor inputs = sg::randn({47, 4}) * 5;
  const Tensor logits = plain(inputs);
  const Tensor guesses = argmax(logits, 1);
  const Tensor labels = where(sg::remainder(sg::arange(47), 3) == 0, 4, guesses);
  const double found = (guesses == 4).sum().item();
  ASSERT_GT(found, 0);
  const sg::dist::Dataset test_set(inputs, labels);
  for (const Layout& layout : layouts()) {
    on_ranks_of(layout, [&](ProcessGroup& world) {
      const auto model = training::distribute<Net>(layout, world);
#include "recipes_10.inc"
      EXPECT_NEAR(scores.at("val_loss"), cross_entropy(logits, labels).item(), 1e-6);
      EXPECT_DOUBLE_EQ(scores.at("accuracy"), (guesses == labels).sum().item() / 47);
      EXPECT_DOUBLE_EQ(scores.at("recall"), found / (labels == 4).sum().item());
    });
  }
}

}  // namespace
