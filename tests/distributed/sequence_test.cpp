// Sequence and context parallelism, on what a stranger might write about positions.

#include <algorithm>
#include <sstream>

#include "distributed/models.h"

namespace {

using namespace support;
namespace dist = sg::dist;
namespace nn = sg::nn;
using dist::ProcessGroup;
using sg::Tensor;
using sg::training::Layout;

constexpr std::int64_t ids_count = 11;
constexpr std::int64_t features = 8;

struct Sequences;
/// What a model does between its embedding and its loss, to `h` [batch, positions, features].
struct Mixer {
  const char* text;
  Tensor (*run)(const Sequences& m, const Tensor& h);
};

struct Sequences : nn::Module {
  explicit Sequences(Mixer mixer) : mixer(mixer) {
    nn::init::normal_(filter);
    to(sg::float64);
  }
  Tensor forward(const Tensor& ids) const {
    const Tensor h = tokens(ids);
    return head(
        norm(h + sg::dropout(down(sg::tanh(up(h + mixer.run(*this, h)))), 0.1, training())));
  }
  /// [batch, heads, positions, 2]
  Tensor in_heads(const nn::Handle<nn::Linear>& layer, const Tensor& h) const {
    return layer(h).view({h.size(0), h.size(1), -1, 2}).transpose(1, 2);
  }
  Tensor attend(const Tensor& h, const Tensor& memory, sg::AttentionOptions options) const {
    options.enable_gqa = true;
    return merged(sg::scaled_dot_product_attention(
        rotary(in_heads(query, h)), rotary(in_heads(key, memory)), in_heads(key, memory), options));
  }
  Tensor merged(const Tensor& heads) const {
    return out(heads.transpose(1, 2).reshape({heads.size(0), heads.size(2), features}));
  }

  static dist::TensorPlan tensor_plan() {
    using enum dist::TensorSplit;
    return {{"tokens", vocabulary}, {"query", columns}, {"key", columns},    {"out", rows},
            {"up", columns},        {"down", rows},     {"attention", heads}};
  }
  static dist::SequencePlan sequence_plan() { return {.after = {"tokens"}}; }

  Mixer mixer;
  Tensor& filter = add_parameter("filter", sg::Shape{features, 1, 1, 3});
  nn::Handle<nn::Embedding> tokens = add<nn::Embedding>("tokens", ids_count, features);
  nn::Handle<nn::Embedding> places = add<nn::Embedding>("places", 16, features);
  nn::Handle<nn::RotaryEmbedding> rotary = add<nn::RotaryEmbedding>("rotary", 2);
  nn::Handle<nn::Linear> query = add<nn::Linear>("query", features, features);
  nn::Handle<nn::Linear> key = add<nn::Linear>("key", features, features / 2);
  nn::Handle<nn::Linear> out = add<nn::Linear>("out", features, features);
  nn::Handle<nn::MultiheadAttention> attention =
      add<nn::MultiheadAttention>("attention", features, 2, 0.2);
  nn::Handle<nn::Linear> up = add<nn::Linear>("up", features, 4);
  nn::Handle<nn::Linear> down = add<nn::Linear>("down", 4, features);
  nn::Handle<nn::LayerNorm> norm = add<nn::LayerNorm>("norm", features);
  nn::Handle<nn::BatchNorm1d> batch_norm = add<nn::BatchNorm1d>("batch_norm", features);
  nn::Handle<nn::Linear> head = add<nn::Linear>("head", features, ids_count);
};

Tensor lower_triangle(const Tensor& h) {
  return sg::tril(sg::ones({h.size(1), h.size(1)}, {.dtype = sg::boolean}));
}

Tensor own_attention(const Sequences& m, const Tensor& h) {
  const Tensor q = m.in_heads(m.query, h);
  const Tensor scores = sg::matmul(q, sg::cos(q).transpose(2, 3));
  const Tensor weights = sg::softmax(sg::masked_fill(scores, ~lower_triangle(h), -INFINITY), -1);
  return m.merged(sg::matmul(sg::dropout(weights, 0.2, m.training()), q));
}

Tensor own_op(const Tensor& h, const Tensor& gain) {
  sg::autograd::Op op("scaled_square", {h, gain});
  op.save({h, gain});
  return op.finish(gain * h * h, [](sg::autograd::Backward& back) {
    back.add_grad(0, 2 * back.grad() * back.saved(1) * back.saved(0));
    back.add_grad(1, back.grad() * back.saved(0) * back.saved(0));
  });
}

Tensor recurrence(const Tensor& h) {
  std::vector<Tensor> states{h.select(1, 0)};
  for (std::int64_t t = 1; t < h.size(1); ++t)
    states.push_back(sg::tanh(states.back() + h.select(1, t)));
  return sg::stack(states, 1);
}

#define MIXER(...)                                                                                 \
  Mixer {                                                                                          \
    #__VA_ARGS__,                                                                                  \
        [](const Sequences& m [[maybe_unused]], const Tensor& h) -> Tensor { return __VA_ARGS__; } \
  }

const std::vector<Mixer> mixers{
    MIXER(m.attend(h, h, {.dropout_p = m.training() ? 0.2 : 0, .is_causal = true})),
    MIXER(m.attend(h, h, {.attn_mask = lower_triangle(h).transpose(0, 1)})),
    MIXER(m.attend(h.slice(1, 0, h.size(1)), m.places(sg::arange(5)).expand({h.size(0), 5, -1}),
                   {.is_causal = true})),
    MIXER(m.attend(h, h.slice(1, h.size(1) / 3), {.is_causal = true})),
    MIXER(m.attention(h, h, h, nn::AttentionMasks{.key_padding_mask = h.select(2, 0) > 0.5})),
    MIXER(own_attention(m, h)),
    MIXER(m.places(sg::arange(h.size(1)))),
    MIXER(m.places->weight.slice(0, 0, h.size(1)) * sg::randn_like(h)),
    MIXER(h.sum(1, true) / h.size(1) + h.mean({0, 1}) + sg::amax(h, 1, true) + sg::softmax(h, 1)),
    MIXER(sg::cat({sg::zeros_like(h.slice(1, 0, 1)), h.slice(1, 0, -1)}, 1) + sg::cumsum(h, 1)),
    MIXER(sg::conv2d(sg::pad(h.transpose(1, 2).unsqueeze(2), {2, 0}), m.filter, {},
                     {.groups = features})
              .squeeze(2)
              .transpose(1, 2)),
    MIXER(m.down(m.up(h.reshape({-1, features}))).view(h.shape()) + sg::flip(h, 1)),
    MIXER(own_op(h, m.filter.view({features, 3}).select(1, 0)) + recurrence(h)),
    MIXER(h.clone().mul_(m.places(sg::arange(h.size(1)))).add_(h.slice(1, -1))),
    MIXER(sg::split_like(sg::cumsum(sg::own_part(h), 1), h)),
    MIXER(sg::checkpoint(
        sg::Recompute::selective,
        [&m](const Tensor& x) { return sg::sin(m.attend(x, x, {.is_causal = true})); }, h))};

/// The weights after two steps, and the validation loss.
sg::StateDict train_sequences(const Layout& layout, const ProcessGroup& world, const Mixer& mixer,
                              std::int64_t length) {
  sg::manual_seed(5);
  const auto model = sg::training::distribute<Sequences>(layout, world, mixer);
  const Tensor ids = sg::remainder(sg::pow(sg::arange(3 * length), 2), ids_count).view({3, length});
  // The targets are shifted in the loss, and some are ignored.
  const auto loss = [&](const dist::Batch& batch) {
    const Tensor targets = sg::where(batch.inputs == 4, -100, batch.inputs).slice(1, 1);
    const Tensor logits = model(batch.inputs).slice(1, 0, -1);
    return sg::training::Total{sg::cross_entropy(logits.reshape({-1, ids_count}), targets.flatten(),
                                                 {.reduction = sg::Reduction::sum}),
                               (targets >= 0).sum()};
  };
  sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  sg::training::Evaluation evaluation(model, loss);
  for (const dist::Batch& batch : dist::DataLoader({ids, ids}, model.data_group(), {2})) {
    sg::training::compute_gradients(model, batch, loss);
    sg::optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
    evaluation.add(batch);
  }
  sg::StateDict state = model->state_dict();
  state["val_loss"] = sg::tensor(evaluation.scores().at("val_loss"), {.dtype = sg::float64});
  return state;
}

void expect_one_ranks_result(const Layout& layout, const std::vector<Mixer>& all,
                             std::initializer_list<std::int64_t> lengths) {
  for (const Mixer& mixer : all) {
    for (const std::int64_t length : lengths) {
      sg::StateDict expected;
      on_ranks(1, [&](ProcessGroup& world) {
        expected = train_sequences({.device = "cpu"}, world, mixer, length);
      });
      on_ranks(static_cast<int>(layout.ranks), [&](ProcessGroup& world) {
        SCOPED_TRACE(std::string(mixer.text) + " of length " + std::to_string(length));
        expect_same_state(train_sequences(layout, world, mixer, length), expected, 1e-9);
      });
    }
  }
}

TEST(SplitSequence, ContextParallelismGivesOneRanksResult) {
  expect_one_ranks_result({.ranks = 3, .device = "cpu", .cp = 3}, mixers, {2, 4, 13});
}

TEST(SplitSequence, SequenceParallelismGivesOneRanksResult) {
  expect_one_ranks_result({.ranks = 2, .tp = 2, .device = "cpu", .sequence_parallel = true}, mixers,
                          {7});
}

TEST(SplitSequence, BothTogetherGiveOneRanksResult) {
  expect_one_ranks_result({.strategy = "fsdp",
                           .ranks = 4,
                           .tp = 2,
                           .device = "cpu",
                           .cp = 2,
                           .sequence_parallel = true},
                          mixers, {3, 9});
}

TEST(SplitSequence, BatchNormCountsEachSampleOnce) {
  const Mixer normed = MIXER(m.batch_norm(h.transpose(1, 2)).transpose(1, 2));
  for (const std::int64_t ranks : {2, 4})
    expect_one_ranks_result({.strategy = "ddp", .ranks = ranks, .device = "cpu", .cp = 2}, {normed},
                            {5});
}

TEST(SplitSequence, ATensorShowsItsWholeLengthAndHoldsItsShare) {
  on_ranks(4, [](ProcessGroup& world) {
    const Tensor whole = sg::arange(8 * 64).view({8, 64}).to(sg::float32);
    const std::int64_t before = sg::memory_stats().live_bytes;
    const Tensor x = dist::split_context(whole, world);
    EXPECT_EQ(sg::memory_stats().live_bytes - before, 4 * whole.numel() / 4);
    EXPECT_EQ(x.shape(), whole.shape());
    EXPECT_TRUE(identical(x.full_tensor(), whole));

    const dist::CommStats stats = world.stats();
    x.slice(0, 2, 5).zero_();
    EXPECT_EQ(world.stats().all_gathers, stats.all_gathers);
    whole.slice(0, 2, 5).zero_();
    EXPECT_TRUE(identical(x.full_tensor(), whole));
  });
}

TEST(SplitSequence, WhatWouldSeeOnlyARanksPositionsThrows) {
  on_ranks(2, [](ProcessGroup& world) {
    const Tensor x = dist::split_context(sg::ones({4, 3}), world);
    const auto own_kernel = [&] {
      sg::autograd::Op op("scan", {x});
      x.data_ptr();
    };
    EXPECT_TRUE(fails_with(own_kernel, {"scan: cannot", "make_whole"}));
    EXPECT_TRUE(fails_with([&] { x.to_vector<float>(); }, {"to_vector", "make_whole"}));
    EXPECT_TRUE(fails_with([&] { x.select(0, 1).zero_(); }, {"fill_: cannot", "make_whole"}));
    EXPECT_TRUE(fails_with([&] { world.all_reduce(x); }, {"split positions", "make_whole"}));
    EXPECT_TRUE(fails_with([&] { world.broadcast(x, 0); }, {"broadcast: cannot", "make_whole"}));
    EXPECT_TRUE(fails_with([&] { x + sg::ones({2, 3}); }, {"add: shapes differ"}));
    EXPECT_TRUE(
        fails_with([&] { dist::split_context(*make_stack(1, 2), world, {.after = {"embedding"}}); },
                   {"no module has the path 'embedding'"}));
  });
}

TEST(SplitSequence, AGatheredViewThrowsOnceItsTensorHasChanged) {
  on_ranks(3, [](ProcessGroup& world) {
    const Tensor x = dist::split_context(sg::ones({6, 3}), world).clone();
    const std::vector views{x.select(0, 1), x.slice(0, 0, 6, 2).detach(), x.unbind(0)[2]};
    for (const Tensor& view : views) EXPECT_EQ(view.mean().item(), 1);
    x.mul_(2);
    for (const Tensor& view : views)
      EXPECT_TRUE(fails_with([&] { view.mean(); }, {"take the view again"}));
    EXPECT_EQ(x.select(0, 1).mean().item(), 2);
  });
}

TEST(SplitSequence, AProgramsOwnSumOverTheTensorRanksCountsOnce) {
  on_ranks(4, [](ProcessGroup& world) {
    const dist::Mesh mesh(world, {{"cp", 2}, {"tp", 2}});
    sg::manual_seed(1);
    const auto layer = nn::make<nn::Linear>(3, 4);
    const Tensor x = sg::sin(sg::arange(15).view({5, 3}));
    const Tensor expected = layer(x).sum(-1);
    dist::parallelize(*layer, mesh["tp"], {{"", dist::TensorSplit::columns}});
    const Tensor sums = layer(dist::split_context(x, mesh["cp"])).sum(-1);
    EXPECT_TRUE(close(dist::sum_parallel(sg::make_whole(sums), mesh["tp"]), expected));
    EXPECT_TRUE(close(dist::sum_parallel(sums.mean(), mesh["tp"]), expected.mean()));
  });
}

TEST(RingAttention, SendsOnlyTheKeyHeadsAndGivesEveryRankEqualWork) {
  constexpr int ranks = 4;
  constexpr std::int64_t length = 64;
  on_ranks(ranks, [&](ProcessGroup& world) {
    const auto split = [&](std::int64_t heads) {
      return dist::split_context(sg::ones({1, heads, length, 8}), world);
    };
    const dist::CommStats before = world.stats();
    sg::scaled_dot_product_attention(split(6), split(2), split(2),
                                     {.is_causal = true, .enable_gqa = true});
    EXPECT_EQ(world.stats().all_gathers, before.all_gathers);
    EXPECT_EQ(world.stats().bytes_sent - before.bytes_sent,
              (ranks - 1) * 2 * (2 * length / ranks * 8) * 4);

    // Query i has i + 1 keys to look at. A printed tensor shows this rank's part.
    std::string text = sg::to_string(dist::split_context(sg::arange(1, length + 1), world, 0));
    std::ranges::replace(text, ',', ' ');
    std::istringstream numbers(text.substr(text.find('[') + 1));
    std::int64_t pairs = 0;
    for (std::int64_t keys = 0; numbers >> keys;) pairs += keys;
    EXPECT_EQ(pairs, length * (length + 1) / 2 / ranks);
  });
}

TEST(SplitSequence, ABlockReplacesItsAllReducesByTheirHalves) {
  on_ranks(2, [](ProcessGroup& world) {
    using enum dist::TensorSplit;
    const auto layer = nn::make<nn::TransformerEncoderLayer>(
        8, 2, nn::TransformerEncoderLayerOptions{.dim_feedforward = 16});
    dist::parallelize(*layer, world,
                      {{"self_attn", heads}, {"linear1", columns}, {"linear2", rows}});
    dist::split_sequence(*layer, world, {});
    const Tensor x = dist::split_sequence(sg::ones({2, 5, 8}), world);
    const dist::CommStats before = world.stats();
    EXPECT_TRUE(sg::is_split(layer(x)));
    EXPECT_EQ(world.stats().all_reduces, before.all_reduces);
    EXPECT_EQ(world.stats().all_gathers - before.all_gathers, 2);
    EXPECT_EQ(world.stats().reduce_scatters - before.reduce_scatters, 2);
  });
}

}  // namespace
