#include "distributed/models.h"

namespace {

using namespace support;
namespace dist = sg::dist;
namespace nn = sg::nn;
using dist::ProcessGroup;
using sg::Tensor;
using enum dist::TensorSplit;

TEST(Mesh, MakesAGroupForEachDimension) {
  on_ranks(12, [](ProcessGroup& world) {
    const dist::Mesh mesh(world, {{"pp", 2}, {"dp", -1}, {"tp", 2}});
    const Tensor grid = sg::arange(12).view({2, 3, 2});
    const auto members = [&](const char* name) {
      return dist::all_gather(sg::full({1}, world.rank()), mesh[name]);
    };
    const auto [pp, dp, tp] = std::array{world.rank() / 6, world.rank() / 2 % 3, world.rank() % 2};
    EXPECT_TRUE(identical(members("tp"), grid[pp][dp]));
    EXPECT_TRUE(identical(members("dp"), grid[pp].select(1, tp)));
    EXPECT_TRUE(identical(members("pp"), grid.select(2, tp).select(1, dp)));
    EXPECT_TRUE(fails_with([&] { dist::Mesh(world, {{"dp", -1}, {"tp", 5}}); },
                           {"tp 5 does not divide the 12 ranks"}));
  });
}

TEST(Differentiable, CollectivesGiveTheGradientOfTheSumOfAllLosses) {
  const auto input = [](int rank) {
    return sg::sin(sg::arange(12).view({2, 6}) + rank).requires_grad_();
  };
  const auto loss = [](const Tensor& y, int rank) {
    return (sg::sin(y + rank) * sg::arange(y.numel()).view(y.shape())).sum();
  };
  using Together = std::function<Tensor(const Tensor&, const ProcessGroup&)>;
  using Alone = std::function<Tensor(const std::vector<Tensor>&, int rank)>;
  const std::vector<std::pair<Together, Alone>> cases{
      {dist::all_reduce, [](const auto& all, int) { return sg::stack(all).sum(0); }},
      {[](const Tensor& x, const auto& group) { return dist::all_gather(x, group, -1); },
       [](const auto& all, int) { return sg::cat(all, -1); }},
      {[](const Tensor& x, const auto& group) { return dist::reduce_scatter(x, group, 1); },
       [](const auto& all, int rank) { return sg::stack(all).sum(0).chunk(3, 1)[rank]; }},
      {[](const Tensor& x, const ProcessGroup& group) {
         const Tensor sent = dist::send(x, (group.rank() + 1) % 3, group);
         return dist::recv((group.rank() + 2) % 3, group) + sent;
       },
       [](const auto& all, int rank) { return all[(rank + 2) % 3]; }}};
  for (const auto& pair : cases) {
    on_ranks(3, [&](ProcessGroup& world) {
      const std::vector<Tensor> all{input(0), input(1), input(2)};
      for (int rank = 0; rank < 3; ++rank) loss(pair.second(all, rank), rank).backward();
      const Tensor x = input(world.rank());
      const Tensor y = pair.first(x, world);
      EXPECT_TRUE(close(y, pair.second(all, world.rank())));
      loss(y, world.rank()).backward();
      EXPECT_TRUE(close(x.grad(), all[world.rank()].grad(), 1e-4));
    });
  }
}

TEST(ModelParallel, AutogradCrossesDevices) {
  const auto plain = make_stack(2, 5);
  plain(input_of(0, 5)).sum().backward();
  const auto placed = make_stack(2, 5);
  Tensor x = input_of(0, 5) * placed->scale;
  for (int i = 0; i < 2; ++i) {
    const sg::Device device{.index = i + 1};
    (*placed->blocks)[i]->to(device);
    x = (*placed->blocks)[i](x.to(device));
  }
  x.sum().backward();
  EXPECT_EQ((*placed->blocks)[1]->layer->weight.grad().device().index, 2);
  EXPECT_NEAR(sg::optim::clip_grad_norm_(placed.parameters(), 1).item(),
              sg::optim::clip_grad_norm_(plain.parameters(), 1).item(), 1e-6);
  expect_same_state(after_a_step(*placed), after_a_step(*plain));
}

const dist::TensorPlan layer_plan{{"self_attn", heads}, {"linear1", columns}, {"linear2", rows}};

auto make_layer() {
  sg::manual_seed(2);
  return nn::make<nn::TransformerEncoderLayer>(
      12, 6, nn::TransformerEncoderLayerOptions{.dim_feedforward = 24, .dropout = 0.3});
}

TEST(TensorParallel, ABlockCostsTwoAllReducesEachWayAndAShareOfItsWeights) {
  const auto input = [] {
    return sg::sin(sg::arange(2 * 5 * 12).view({2, 5, 12})).requires_grad_();
  };
  const auto plain = make_layer();
  const Tensor expected = plain(input());
  sg::sin(expected).sum().backward();
  const double norm = sg::optim::grad_norm(plain.parameters()).item();
  const sg::StateDict updated = after_a_step(*plain);

  for (const int ranks : {2, 3}) {
    on_ranks(ranks, [&](ProcessGroup& world) {
      const auto layer = make_layer();
      if (ranks == 2) layer->state_dict();  // weights that exist already are split too
      dist::parallelize(*layer, world, layer_plan);
      std::int64_t own = 0;
      for (const Tensor& parameter : layer.parameters()) own += parameter.numel();
      EXPECT_EQ(own, (4 * 12 * 12 + 3 * 12 + 2 * 12 * 24 + 24) / ranks + 6 * 12);

      const dist::CommStats before = world.stats();
      const Tensor y = layer(input());
      EXPECT_EQ(world.stats().all_reduces - before.all_reduces, 2);
      sg::sin(y).sum().backward();
      EXPECT_EQ(world.stats().all_reduces - before.all_reduces, 4);
      EXPECT_EQ(world.stats().all_gathers, before.all_gathers);
      EXPECT_TRUE(close(y, expected));
      EXPECT_NEAR(sg::optim::grad_norm(layer.parameters()).item(), norm, 1e-5 * norm);
      expect_same_state(after_a_step(*layer), updated, 1e-4);
    });
  }
}

TEST(TensorParallel, CrossAttentionGivesItsInputsWholeGradients) {
  const auto gradients = [](const nn::Handle<nn::TransformerEncoderLayer>& layer) {
    const Tensor query = input_of(0, 12).unsqueeze(0).requires_grad_();
    const Tensor memory = input_of(1, 12).unsqueeze(0).requires_grad_();
    layer->eval();
    return sg::cat(sg::autograd::grad({sg::sin(layer->self_attn(query, memory, memory)).sum()},
                                      {query, memory}));
  };
  on_ranks(2, [&](ProcessGroup& world) {
    const auto layer = make_layer();
    dist::parallelize(*layer, world, layer_plan);
    EXPECT_TRUE(close(gradients(layer), gradients(make_layer())));
  });
}

struct Words : nn::Module {
  explicit Words(std::int64_t count)
      : table(add<nn::Embedding>("table", count, 4)), head(add<nn::Linear>("head", 4, count)) {
    head->weight = table->weight;
  }
  Tensor forward(const Tensor& ids, const Tensor& targets,
                 const sg::CrossEntropyOptions& options = {}) const {
    return sg::linear_cross_entropy(sg::tanh(table(ids)), head->weight, targets, head->bias,
                                    options);
  }
  nn::Handle<nn::Embedding> table;
  nn::Handle<nn::Linear> head;
};

TEST(TensorParallel, SplitsAnyVocabularyWithoutGatheringTheLogits) {
  for (const std::int64_t count : {2, 7, 1000}) {
    on_ranks(3, [&](ProcessGroup& world) {
      const auto make = [&] {
        sg::manual_seed(3);
        return nn::make<Words>(count);
      };
      const auto plain = make();
      const auto split = make();
      dist::parallelize(*split, world, {{"table", vocabulary}, {"head", vocabulary}});
      const Tensor ids = sg::tensor({count - 1, count / 2, count / 3, count - 1});
      const Tensor targets =
          sg::tensor({count / 2, std::int64_t{-100}, count - 1, std::int64_t{0}});
      for (const sg::CrossEntropyOptions& options :
           {sg::CrossEntropyOptions{},
            {.reduction = sg::Reduction::none, .label_smoothing = 0.2}}) {
        const std::int64_t before = world.stats().bytes_sent;
        const Tensor loss = split(ids, targets, options);
        loss.sum().backward();
        EXPECT_LT(world.stats().bytes_sent - before, 400);
        EXPECT_TRUE(close(loss, plain(ids, targets, options)));
        plain(ids, targets, options).sum().backward();
      }
      EXPECT_TRUE(close(split->head(split->table(ids)), plain->head(plain->table(ids))));
      expect_same_state(after_a_step(*split), after_a_step(*plain));
      EXPECT_TRUE(fails_with([&] { split(ids + 1, targets); },
                             {"embedding", "out of range for size " + std::to_string(count)}));
      EXPECT_TRUE(
          fails_with([&] { split(ids, ids + 1); }, {"linear_cross_entropy", "out of range"}));
    });
  }
}

TEST(TensorParallel, RefusesWhatCannotBeSplit) {
  on_ranks(4, [](ProcessGroup& world) {
    const auto refuses = [&](const dist::TensorPlan& plan, std::string_view reason) {
      return fails_with([&] { dist::parallelize(*make_layer(), world, plan); }, {reason});
    };
    EXPECT_TRUE(refuses(layer_plan, "4 ranks do not divide the 6 heads of 'self_attn'"));
    EXPECT_TRUE(refuses({{"linear3", rows}}, "no module has the path 'linear3'"));
    EXPECT_TRUE(refuses({{"norm1", rows}}, "'norm1' is not a kind"));
    EXPECT_TRUE(refuses({{"linear*", rows}, {"linear1", columns}}, "two ways"));
  });
}

TEST(TensorParallel, AddsTheBiasOfASingleOutputOnce) {
  struct Scorer : sg::nn::Module {
    sg::Tensor forward(const sg::Tensor& x) const { return head(up(x)); }
    sg::nn::Handle<sg::nn::Linear> up = add<sg::nn::Linear>("up", 3, 4);
    sg::nn::Handle<sg::nn::Linear> head = add<sg::nn::Linear>("head", 4, 1);
  };
  support::on_ranks(2, [](sg::dist::ProcessGroup& world) {
    sg::manual_seed(0);
    const auto model = sg::nn::make<Scorer>();
    const sg::Tensor expected = model(sg::ones({1, 3})).detach();
    using enum sg::dist::TensorSplit;
    sg::dist::parallelize(*model, world, {{"up", columns}, {"head", vocabulary}});
    const sg::Tensor score = sg::make_whole(model(sg::ones({1, 3})));
    EXPECT_TRUE(support::close(score, expected));
    score.sum().backward();
    EXPECT_EQ(model->head->bias.grad().full_tensor().item(), 1);
  });
}

}  // namespace
