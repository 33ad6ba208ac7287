// Blocks as users write them, between a layer split by columns and one split by rows.

#include "distributed/models.h"

namespace {

using namespace support;
namespace dist = sg::dist;
namespace nn = sg::nn;
using dist::ProcessGroup;
using sg::Tensor;
using enum dist::TensorSplit;

constexpr std::int64_t width = 8;
constexpr std::int64_t hidden = 16;
constexpr std::int64_t head = 4;

struct UserBlock : nn::Module {
  using Body = std::function<Tensor(const UserBlock&, const Tensor& x)>;

  UserBlock(Body body, ProcessGroup group) : body(std::move(body)), group(std::move(group)) {
    for (const Tensor& parameter : {scale, gain, head_gain})
      nn::init::uniform_(parameter, 0.5, 1.5);
  }
  Tensor forward(const Tensor& x) const { return body(*this, first(x)); }

  Body body;
  ProcessGroup group;
  Tensor& scale = add_parameter("scale", sg::Shape{});
  Tensor& gain = add_parameter("gain", sg::Shape{hidden});
  Tensor& head_gain = add_parameter("head_gain", sg::Shape{head});
  nn::Handle<nn::Linear> first = add<nn::Linear>("first", width, width);
  nn::Handle<nn::Linear> up = add<nn::Linear>("up", width, hidden);
  nn::Handle<nn::Linear> gate = add<nn::Linear>("gate", width, hidden);
  nn::Handle<nn::Linear> key = add<nn::Linear>("key", width, 2 * head);
  nn::Handle<nn::Linear> whole_key = add<nn::Linear>("whole_key", width, 2 * head);
  nn::Handle<nn::Linear> unsplit = add<nn::Linear>("unsplit", width, hidden);
  nn::Handle<nn::Linear> down = add<nn::Linear>("down", hidden, width);
};

using AfterBackward = std::function<void(const UserBlock&)>;

sg::StateDict train(const UserBlock::Body& body, ProcessGroup& world, int parts,
                    const AfterBackward& after) {
  const dist::Mesh mesh(world, {{"dp", -1}, {"tp", parts}});
  sg::manual_seed(4);
  const auto block = nn::make<UserBlock>(body, mesh["tp"]);
  dist::parallelize(*block, mesh["tp"],
                    {{"up", columns}, {"gate", columns}, {"key", columns}, {"down", rows}});
  const auto model = mesh["dp"].size() > 1 ? dist::FSDP(block, mesh["dp"]) : dist::Parallel(block);
  sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  const Tensor data = sg::sin(sg::arange(12 * 3 * width).view({12, 3, width}));
  for (const auto& [x, y, weight] :
       dist::DataLoader({data, data}, mesh["dp"], {.global_batch = 4})) {
    optimizer.zero_grad();
    (sg::mse_loss(model(x), y) * weight).backward();
    if (after) after(*block);
    optimizer.step();
  }
  return model->state_dict();
}

/// Every rank's copy is compared, since those of an unsplit parameter could drift apart.
void expect_as_one_rank(const UserBlock::Body& body, const AfterBackward& after = {}) {
  sg::StateDict expected;
  on_ranks(1, [&](ProcessGroup& world) { expected = train(body, world, 1, after); });
  for (const int ranks : {2, 4}) {
    on_ranks(ranks, [&](ProcessGroup& world) {
      expect_same_state(train(body, world, 2, after), expected);
    });
  }
}

void expect_refusal(const UserBlock::Body& body, std::initializer_list<std::string_view> words) {
  EXPECT_TRUE(fails_with(
      [&] { on_ranks(2, [&](ProcessGroup& world) { train(body, world, 2, {}); }); }, words));
}

#define BLOCK(...) [](const UserBlock& m, const Tensor& x) -> Tensor { __VA_ARGS__; }
/// What comes between `up`, whose result is `h`, and `down`.
#define BETWEEN(...) BLOCK(const Tensor h = m.up(x); return m.down(__VA_ARGS__))

Tensor in_heads(const Tensor& h) { return h.view({h.size(0), h.size(1), -1, head}); }

TEST(SplitBlocks, SumTheGradientsOfUnsplitParameters) {
  expect_as_one_rank(BETWEEN(h * m.scale));
  expect_as_one_rank(BETWEEN(h * m.gain + m.unsplit(x)));
  expect_as_one_rank(BETWEEN(h * m.scale.expand(h.shape())));
  expect_as_one_rank(BETWEEN(h.clone().mul_(m.gain).add_(m.scale)));
  expect_as_one_rank(BETWEEN(sg::rms_norm(in_heads(h), {head}, m.head_gain).flatten(2)));
  expect_as_one_rank(
      BETWEEN(sg::rms_norm(h.view({-1, head}), {head}, m.head_gain).view(h.shape())));
}

TEST(SplitBlocks, FollowWeightsThatAreDerivedFromSplitOnes) {
  expect_as_one_rank(BLOCK(
      return sg::linear(m.up(x).to(sg::float64), m.down->weight.to(sg::float64)).to(sg::float32)));
  expect_as_one_rank(BLOCK(return sg::linear(
      m.up(x), m.down->weight * sg::triu(sg::ones({width, hidden})), m.down->bias)));
  expect_as_one_rank(BLOCK(return sg::matmul(m.up(x), m.down->weight.transpose(0, 1))));
  expect_as_one_rank(BLOCK(return sg::linear(sg::tanh(m.up(x)), m.up->weight.transpose(0, 1))));
  expect_as_one_rank(BLOCK(return m.down(sg::linear(x, sg::dropout(m.up->weight, 0.3)))));
}

TEST(SplitBlocks, ReduceOverAllFeatures) {
  expect_as_one_rank(
      BETWEEN((h - h.mean(-1, true)) * sg::rsqrt(sg::var(h, -1, {.keepdim = true}))));
  expect_as_one_rank(BETWEEN(h / sg::norm(h, 2, -1, true) + sg::amax(h, -1, true)));
  expect_as_one_rank(BETWEEN(sg::layer_norm(h, {hidden}, m.gain)));
  expect_as_one_rank(BETWEEN(sg::rms_norm(h, {h.size(-1)})));
  expect_as_one_rank(BETWEEN(sg::softmax(h, -1)));
  expect_as_one_rank(BLOCK(return m.down(m.up(x)) + 0.1 * sg::pow(m.up->weight, 2).sum()));
}

TEST(SplitBlocks, TakeShapesInTheSizesOfTheWholeOrOfAPart) {
  expect_as_one_rank(
      BETWEEN(sg::softmax(h.view({-1, 3, hidden / head, head}), -1).view({-1, 3, hidden})));
  expect_as_one_rank(
      BETWEEN(sg::softmax(h.view({h.size(0), 3, h.size(2) / head, head}), -1).view(h.shape())));
  expect_as_one_rank(BETWEEN(sg::softmax(h.view({-1, hidden}), -1).view(h.shape())));
  expect_as_one_rank(BETWEEN(sg::softmax(h.view({-1, h.size(2)}), -1).view(h.shape())));
  expect_as_one_rank(BETWEEN(
      sg::stack({-h.slice(-1, 1, hidden, 2), h.slice(-1, 0, hidden, 2)}, -1).flatten(2) * m.gain));
  expect_refusal(BETWEEN(h.view({h.size(0), 3, 4, -1}).flatten(2)), {"view", "heads", "-1"});
}

Tensor through_memory(const Tensor& h) {
  sg::autograd::Op op("my_op", {h});
  return op.finish(sg::from_data(h.to_vector<float>(), h.shape()),
                   [](sg::autograd::Backward& back) { back.add_grad(0, back.grad()); });
}

Tensor gated(const Tensor& h) {
  const std::vector<Tensor> halves = h.chunk(2, -1);
  return sg::cat({sg::silu(halves[0]) * halves[1], halves[1]}, -1);
}

TEST(SplitBlocks, RefuseWhatWouldSeeOnePartAloneAndNameTheRemedy) {
  expect_refusal(BETWEEN(gated(h)), {"chunk", "make_whole"});
  expect_refusal(BETWEEN(h * h.select(-1, 0).unsqueeze(-1)), {"select", "make_whole"});
  expect_refusal(BETWEEN(h * h.slice(-1, 0, hidden / 2).sum()), {"slice", "make_whole"});
  expect_refusal(BETWEEN(through_memory(h)), {"my_op", "own_part"});
  expect_refusal(BETWEEN(h * h.to_vector<float>()[0]), {"to_vector", "own_part"});
  expect_refusal(BETWEEN(h * (sg::rand(h.shape()) > 0.5)), {"mul", "rand_like"});
  expect_refusal(BETWEEN(h * sg::dropout(sg::ones({h.size(0), 1, h.size(2)}), 0.5)),
                 {"mul", "full_shape"});
  expect_refusal(BLOCK(const Tensor h = m.up(x); const Tensor noise = sg::empty(h.shape());
                       nn::init::normal_(noise); return m.down(h + noise)),
                 {"add", "randn_like"});

  expect_as_one_rank(BETWEEN(gated(sg::make_whole(h))));
  expect_as_one_rank(BETWEEN(sg::softmax(sg::split_like(through_memory(sg::own_part(h)), h), -1)));
  expect_as_one_rank(BETWEEN(h * (sg::rand_like(h) > 0.5) + sg::randn(h.full_shape())));
  expect_as_one_rank(BETWEEN(h * sg::dropout(sg::ones({h.size(0), 1, hidden}), 0.5)));
}

TEST(SplitBlocks, SayWhenThereAreMoreRanksThanHeads) {
  const UserBlock::Body two_key_heads = BLOCK(return in_heads(m.key(x)).flatten(2));
  const auto on_four = [&](ProcessGroup& world) { train(two_key_heads, world, 4, {}); };
  EXPECT_TRUE(fails_with([&] { on_ranks(4, on_four); }, {"view", "4 ranks must divide the heads"}));
}

TEST(SplitBlocks, DropWhatOneRankDrops) {
  expect_as_one_rank(
      BETWEEN(sg::dropout(in_heads(h).transpose(1, 2), 0.5).transpose(1, 2).flatten(2)));
  expect_as_one_rank(BLOCK(const Tensor h = m.up(x); return sg::dropout(x, 0.5) + m.down(h)));
}

/// Four query heads and two key heads, so that each of two ranks has one.
template <class Attend>
Tensor attention(const UserBlock& m, const Tensor& x, const Tensor& keys, const Attend& attend) {
  const auto heads_first = [](const Tensor& h) {
    return h.view({h.size(0), h.size(1), h.size(2) / head, head}).transpose(1, 2);
  };
  const Tensor mixed = attend(heads_first(m.up(x)), heads_first(keys));
  return m.down(mixed.transpose(1, 2).reshape({x.size(0), x.size(1), mixed.size(1) * head}));
}

Tensor fused(const Tensor& q, const Tensor& k) {
  return sg::scaled_dot_product_attention(
      q, k, sg::sin(k), {.dropout_p = 0.2, .is_causal = true, .enable_gqa = true});
}

Tensor spelt_out(const Tensor& q, const Tensor& shared) {
  const Tensor k = shared.unsqueeze(2).expand({-1, -1, 2, -1, -1}).reshape(q.shape());
  return sg::matmul(sg::dropout(sg::softmax(sg::matmul(q, k.transpose(2, 3)), -1), 0.2), k);
}

Tensor in_one_batch(const Tensor& q, const Tensor& shared) {
  const Tensor k = sg::index_select(shared, 1, (sg::arange(q.size(1)) / 2).to(sg::int64));
  const auto merged = [](const Tensor& h) { return h.reshape({-1, h.size(2), head}); };
  return fused(merged(q), merged(k)).view(q.shape()) *
         sg::softmax(merged(shared), 1).view(shared.shape()).mean(1, true);
}

TEST(SplitBlocks, AttendWithGroupedHeads) {
  expect_as_one_rank(BLOCK(return attention(m, x, m.key(x), fused)));
  expect_as_one_rank(BLOCK(return attention(m, x, m.whole_key(x), fused)));
  expect_as_one_rank(BLOCK(return attention(m, x, m.key(x), spelt_out)));
  expect_as_one_rank(BLOCK(return attention(m, x, m.key(x), in_one_batch)));
  expect_as_one_rank(BETWEEN(sg::silu(m.gate(x)) * h));
}

Tensor scaled_tanh(const Tensor& h, const Tensor& scale) {
  sg::autograd::Op op("scaled_tanh", {h, scale});
  op.save({h, scale});
  return op.finish(sg::tanh(h) * scale, [](sg::autograd::Backward& back) {
    const Tensor y = sg::tanh(back.saved(0));
    back.add_grad(0, back.grad() * back.saved(1) * (1 - y * y));
    back.add_grad(1, back.grad() * y);
  });
}

Tensor centred(const Tensor& h) {
  sg::autograd::Op op("centred", {h});
  return op.finish(h - h.mean(-1, true), [](sg::autograd::Backward& back) {
    back.add_grad(0, back.grad() - back.grad().mean(-1, true));
  });
}

TEST(SplitBlocks, CarryTheSplitThroughAUsersOpsAndHooks) {
  expect_as_one_rank(BETWEEN(sg::softmax(scaled_tanh(h, m.scale), -1)));
  expect_as_one_rank(BETWEEN(scaled_tanh(h, m.gain)));
  expect_as_one_rank(BETWEEN(centred(h)));
  expect_as_one_rank(BETWEEN(sg::checkpoint(scaled_tanh, sg::dropout(h, 0.5), m.gain)));
  expect_as_one_rank(BLOCK(const Tensor h = m.up(x); h.register_hook(
      [](const Tensor& grad) { return grad - grad.mean(-1, true); });
                           return m.down(h)));
}

// Programs that do the ranks' bookkeeping themselves must not have it done twice.

Tensor summed(const Tensor& x, const ProcessGroup& group) {
  Tensor sum = x.clone();
  group.all_reduce(sum);
  return sum;
}

Tensor own_enter(const Tensor& x, const ProcessGroup& group) {
  sg::autograd::Op op("enter", {x});
  return op.finish(
      x, [group](sg::autograd::Backward& back) { back.add_grad(0, summed(back.grad(), group)); });
}

Tensor own_leave(const Tensor& x, const ProcessGroup& group) {
  sg::autograd::Op op("leave", {x});
  return op.finish(summed(x, group),
                   [](sg::autograd::Backward& back) { back.add_grad(0, back.grad()); });
}

Tensor own_share(const Tensor& x, const ProcessGroup& group) {
  return x.chunk(group.size(), -1)[group.rank()];
}

TEST(SplitBlocks, LeaveHandWrittenCollectivesTheirResults) {
  using dist::enter_parallel;
  using dist::sum_parallel;
  expect_as_one_rank(BETWEEN(h * sg::exp(enter_parallel(m.scale, m.group))));
  expect_as_one_rank(BETWEEN(h * sg::exp(own_enter(m.scale, m.group))));
  expect_as_one_rank(BETWEEN(h * own_share(enter_parallel(m.gain, m.group), m.group)));
  expect_as_one_rank(
      BETWEEN(h * sg::rsqrt(dist::all_reduce((h * h).sum(-1, true) / hidden, m.group))));
  expect_as_one_rank(BETWEEN(h - enter_parallel(sum_parallel(h.mean(-1, true), m.group), m.group) /
                                     m.group.size()));
  expect_as_one_rank(
      BETWEEN(h - own_enter(own_leave(h.mean(-1, true), m.group), m.group) / m.group.size()));
  expect_as_one_rank(BETWEEN(
      own_share(enter_parallel(gated(dist::gather_parallel(h, m.group, -1)), m.group), m.group)));
  expect_as_one_rank(
      BLOCK(return sum_parallel(sg::matmul(m.up(x), m.down->weight.transpose(0, 1)), m.group)));
  expect_as_one_rank(
      BLOCK(return x * sum_parallel(sg::zeros({}) + sg::pow(sg::norm(m.up->weight), 2), m.group)));
  expect_as_one_rank(BLOCK(
      return x * sg::logsumexp(dist::gather_parallel(sg::logsumexp(m.up(x), -1, true), m.group, -1),
                               -1, true)));
  expect_as_one_rank(BETWEEN(h * m.scale),
                     [](const UserBlock& m) { m.group.all_reduce(m.scale.grad()); });
}

TEST(SplitBlocks, LeaveHandWrittenCollectivesTheirResultsAroundOtherCode) {
  using dist::enter_parallel;
  using dist::sum_parallel;
  expect_as_one_rank(BETWEEN(scaled_tanh(h, enter_parallel(m.scale, m.group))));
  expect_as_one_rank(
      BLOCK(const Tensor own = sg::tanh(own_share(enter_parallel(x, m.group), m.group));
            const Tensor y = dist::gather_parallel(own, m.group, -1);
            return m.down(m.up(y) * y.mean(-1, true))));
  expect_as_one_rank(
      BLOCK(const Tensor y = m.down(own_share(enter_parallel(m.unsplit(x), m.group), m.group));
            return m.down(sg::linear(y, 2 * m.up->weight))));
  expect_as_one_rank(BLOCK(return sum_parallel(
      sg::zeros(x.shape()) + sg::matmul(m.up(x), m.down->weight.transpose(0, 1)), m.group)));
  expect_as_one_rank(
      BLOCK(return x * summed(sg::ones({}).copy_(m.up->weight.detach().sum()), m.group)));
  expect_as_one_rank(BLOCK(return x * sum_parallel(m.up(x).sum(-1, true).chunk(3, 1)[0], m.group)));
}

TEST(SplitBlocks, HandAGroupThatContainsTheirsEachRanksTerm) {
  on_ranks(4, [](ProcessGroup& world) {
    const auto layer = nn::make<nn::Linear>(width, hidden);
    dist::parallelize(*layer, world.split(world.rank() / 2), {{"", columns}});
    const Tensor count = sg::isfinite(layer(sg::ones({width}))).sum();
    EXPECT_EQ(count.item(), hidden);
    world.all_reduce(count);
    EXPECT_EQ(count.item(), 2 * hidden);
  });
}

TEST(SplitBlocks, TellOneHeadOnEachRankFromItsNeighbours) {
  expect_as_one_rank(
      BLOCK(const Tensor k = m.key(x); return sg::make_whole(
                sg::rms_norm(k.view({-1, head}), {head}, m.head_gain).view(k.shape()))));
  expect_as_one_rank(BLOCK(const Tensor k = m.key(x); return sg::make_whole(
                               (k.view({-1, head}) * m.head_gain).view(k.shape()))));
  expect_as_one_rank(BLOCK(const Tensor h = m.up(x.slice(1, 0, 1));
                           return x + m.down(sg::tanh(h.view({-1, h.size(2)})).view(h.shape()))));
  expect_refusal(BETWEEN(h.view({h.size(0), 3, 1, -1}).flatten(2)), {"view", "heads"});
  expect_refusal(
      BLOCK(const Tensor k = in_heads(m.key(x)); return (k + sg::randn(k.shape())).flatten(2)),
      {"rand_like"});
  expect_refusal(BLOCK(return x * sg::index_select(in_heads(m.key(x)), 2, sg::tensor({0})).sum()),
                 {"index_select"});
}

Tensor through_a_cache(const Tensor& q, const Tensor& k) {
  const Tensor cache = sg::zeros({k.size(0), k.size(1), 5, head});
  cache.slice(2, 0, 3).copy_(k.detach());
  return fused(q, cache.slice(2, 0, 3));
}

TEST(SplitBlocks, SplitWhatIsWrittenIntoOrMadeLikeAPart) {
  expect_as_one_rank(
      BLOCK(const auto heads = [](const Tensor& h) { return in_heads(h).transpose(1, 2); };
            const Tensor k = heads(m.gate(x));
            const Tensor q = sg::stack({heads(m.up(x)), k}, 2).flatten(1, 2);
            return x * sg::sin(q + through_a_cache(q, k)).mean({1, 3}).unsqueeze(-1)));
  expect_as_one_rank(BLOCK(
      const Tensor h = m.up(x); const Tensor nudge = sg::zeros_like(h).requires_grad_();
      const Tensor slope = sg::autograd::grad({sg::sin(h.detach() + nudge).sum()}, {nudge})[0];
      return m.down(h + slope / sg::norm(slope, 2, -1, true))));
  expect_as_one_rank(
      BLOCK(return attention(m, x, m.whole_key(x), [](const Tensor& q, const Tensor& k) {
        return sg::composite::scaled_dot_product_attention(q, k, k, {.enable_gqa = true});
      })));
}

TEST(SplitBlocks, WriteInPlaceWithoutCommunication) {
  on_ranks(2, [](ProcessGroup& world) {
    const auto layer = nn::make<nn::Linear>(width, hidden);
    dist::parallelize(*layer, world, {{"", columns}});
    const sg::NoGrad no_grad;
    if (world.rank() == 0) layer->weight.zero_().add_(sg::ones(layer->weight.shape())).mul_(3);
    EXPECT_TRUE(close(layer->weight.full_tensor()[0], sg::full({width}, 3.0)));
  });
}

TEST(SplitBlocks, StaySplitFromOneShardedUnitToTheNext) {
  const auto train_layers = [](const ProcessGroup& world, int parts) {
    const dist::Mesh mesh(world, {{"dp", -1}, {"tp", parts}});
    sg::manual_seed(5);
    const auto layers = nn::make<nn::Sequential>(
        nn::make<nn::Linear>(width, hidden), nn::make<nn::LayerNorm>(hidden),
        nn::make<nn::Softmax>(-1), nn::make<nn::Linear>(hidden, width));
    dist::parallelize(*layers, mesh["tp"], {{"0", columns}, {"3", rows}});
    const dist::FSDP model(layers, mesh["dp"]);
    sg::sin(model(input_of(0, width))).sum().backward();
    return after_a_step(*model);
  };
  sg::StateDict expected;
  on_ranks(1, [&](ProcessGroup& world) { expected = train_layers(world, 1); });
  on_ranks(4, [&](ProcessGroup& world) { expect_same_state(train_layers(world, 2), expected); });
}

TEST(SplitBlocks, SendOneSumEachWayForEachLayerThatNeedsOne) {
  on_ranks(2, [](ProcessGroup& world) {
    const auto block = nn::make<UserBlock>(BLOCK(return attention(m, x, m.key(x), fused)), world);
    dist::parallelize(*block, world, {{"up", columns}, {"key", columns}, {"down", rows}});
    const dist::CommStats before = world.stats();
    block(sg::ones({2, 3, width})).sum().backward();
    EXPECT_EQ(world.stats().all_reduces - before.all_reduces, 3);
    EXPECT_EQ(world.stats().all_gathers, before.all_gathers);
  });
}

}  // namespace
