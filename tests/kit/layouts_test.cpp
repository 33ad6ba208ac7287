// The test kit passes right models, and fails those whose result depends on the layout.

#include <gtest/gtest-spi.h>
#include <shardgrad/testing.h>

#include "support/checks.h"

namespace {

namespace nn = sg::nn;
using sg::Tensor;
using sg::dist::Batch;
using sg::testing::check_layouts;

struct Block : nn::Module {
  using Between = Tensor (*)(const Tensor&);

  explicit Block(Between between) : between(between) {}
  Tensor forward(const Tensor& x) const { return x + down(between(up(x))); }

  Between between;
  nn::Handle<nn::Linear> up = add<nn::Linear>("up", 4, 60);
  nn::Handle<nn::Linear> down = add<nn::Linear>("down", 60, 4);
};

struct Net : nn::Module {
  explicit Net(Block::Between between = sg::tanh)
      : blocks(add<nn::ModuleList<Block>>("blocks", 2, between)) {}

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

  nn::Handle<nn::ModuleList<Block>> blocks;
  nn::Handle<nn::Dropout> drop = add<nn::Dropout>("drop", 0.25);
  nn::Handle<nn::Linear> head = add<nn::Linear>("head", 4, 3);
};

auto net_with(Block::Between between) {
  return [=] { return nn::make<Net>(between); };
}

sg::dist::Dataset data() {
  return {sin(sg::arange(28)).view({7, 4}), sg::tensor({0, 1, 2, 2, 1, 0, 1})};
}

constexpr auto loss = [](const auto& model, const Batch& batch) {
  return sg::cross_entropy(model(batch.inputs), batch.targets);
};

TEST(CheckLayouts, PassesARightModel) {
  check_layouts(nn::make<Net>, data(), loss,
                {{.ranks = 2},
                 {.strategy = "dp", .ranks = 2},
                 {.strategy = "zero2", .ranks = 3, .accumulate = 2},
                 {.tp = 2},
                 {.strategy = "fsdp", .ranks = 8, .tp = 2, .pp = 2, .accumulate = 2},
                 {.strategy = "fsdp", .ranks = 2, .precision = "bf16"}});
}

TEST(CheckLayouts, FailsAModelThatMixesTheSamplesOfItsShare) {
  const auto centred = net_with([](const Tensor& h) { return h - h.mean(0); });
  check_layouts(centred, data(), loss, {{.tp = 2}});
  EXPECT_NONFATAL_FAILURE(
      check_layouts(centred, data(), loss, {{.tp = 2}, {.strategy = "fsdp", .ranks = 3}}),
      "check_layouts: layout 1 (fsdp, ranks 3): rank 0: step 1: the loss is");
}

TEST(CheckLayouts, FailsAModelThatDividesByTheSizeOfARanksPart) {
  const auto scaled = net_with([](const Tensor& h) { return h / h.size(-1); });
  check_layouts(scaled, data(), loss, {{.ranks = 2}});
  EXPECT_NONFATAL_FAILURE(check_layouts(scaled, data(), loss, {{.tp = 2}}), "(ranks 2, tp 2)");
}

TEST(CheckLayouts, NamesTheTensorWhoseGradientAloneIsALittleWrong) {
  const auto tilted = net_with([](const Tensor& h) {
    return h + (h - h.detach()) * (0.01 * static_cast<double>(h.size(0)));
  });
  EXPECT_NONFATAL_FAILURE(check_layouts(tilted, data(), loss, {{.ranks = 2}}),
                          "step 1: blocks.0.down.bias: ");
}

TEST(CheckLayouts, FailsABufferThatOnlyALaterRankHasWrong) {
  struct Remembering : nn::Module {
    Tensor forward(const Tensor& x) const {
      first.copy_(x[0][0]);
      return head(x);
    }
    Tensor& first = add_buffer("first", sg::zeros({}));
    nn::Handle<nn::Linear> head = add<nn::Linear>("head", 4, 3);
  };
  EXPECT_NONFATAL_FAILURE(check_layouts(nn::make<Remembering>, data(), loss, {{.ranks = 2}}),
                          "rank 1: step 1: first: ");
}

TEST(CheckLayouts, FailsAnOptimizerThatLooksAtItsShardAlone) {
  struct Normalised : sg::optim::SGD {
    using SGD::SGD;
    void step() override {
      for (const Tensor& parameter : parameters()) parameter.grad().div_(norm(parameter.grad()));
      SGD::step();
    }
  };
  const sg::testing::LayoutOptions options{.optimizer = [](const auto& parameters) {
    return std::make_unique<Normalised>(parameters, sg::optim::SGDOptions{.lr = 0.1});
  }};
  check_layouts(nn::make<Net>, data(), loss, {{.ranks = 2}}, options);
  EXPECT_NONFATAL_FAILURE(
      check_layouts(nn::make<Net>, data(), loss, {{.strategy = "fsdp", .ranks = 2}}, options),
      "elements differ");
}

TEST(CheckLayouts, ReportsARefusalAndRefusesToCheckNothing) {
  EXPECT_NONFATAL_FAILURE(check_layouts(nn::make<Net>, data(), loss, {{.ranks = 3, .tp = 2}}),
                          "does not divide the 3 ranks");
  EXPECT_NONFATAL_FAILURE(check_layouts(nn::make<Net>, data(), loss, {}), "at least one layout");
  const auto flat = [](const auto& model, const Batch& batch) { return loss(model, batch) * 0; };
  EXPECT_NONFATAL_FAILURE(check_layouts(nn::make<Net>, data(), flat, {{.ranks = 2}}),
                          "on one rank: training changes nothing");
}

}  // namespace
