// Frozen parameters, mixed dtypes and a user's own state, under sharding.

#include "distributed/wrapping.h"

namespace {

using namespace support;
namespace dist = sg::dist;
namespace nn = sg::nn;
using dist::ProcessGroup;
using sg::Tensor;

constexpr std::int64_t width = 64;
constexpr std::int64_t depth = 4;

/// A frozen layer with a low-rank pair beside it.
struct Adapted : nn::Module {
  explicit Adapted(sg::DType dtype) {
    base->to(dtype);
    base->requires_grad_(false);
  }
  Tensor forward(const Tensor& x) const {
    return sg::tanh(base(x.to(base->weight.dtype())).to(x.dtype()) + up(down(x)));
  }

  nn::Handle<nn::Linear> down = add<nn::Linear>("down", width, 2, false);
  nn::Handle<nn::Linear> base = add<nn::Linear>("base", width, width, false);
  nn::Handle<nn::Linear> up = add<nn::Linear>("up", 2, width, false);
};

nn::Handle<nn::Sequential> make_adapted(sg::DType dtype = sg::float32) {
  sg::manual_seed(1);
  auto model = nn::make<nn::Sequential>();
  for (std::int64_t i = 0; i < depth; ++i) model->append(nn::make<Adapted>(dtype));
  return model;
}

/// Returns the bytes that the last of two steps sent.
template <class Model>
std::int64_t train(const nn::Handle<Model>& model, const ProcessGroup& world) {
  std::int64_t before = 0;
  for (int step = 0; step < 2; ++step) {
    before = world.stats().bytes_sent;
    model->zero_grad();
    model(input_of(world.rank(), width)).mean().backward();
    sg::optim::SGD(model.parameters(), {.lr = 1}).step();
    world.barrier();
  }
  return world.stats().bytes_sent - before;
}

template <class Model>
void train_alone(const nn::Handle<Model>& plain, int ranks) {
  for (int step = 0; step < 2; ++step) {
    plain->zero_grad();
    mean_over_ranks(ranks, [&](int rank) {
      return plain(input_of(rank, width)).mean();
    }).backward();
    sg::optim::SGD(plain.parameters(), {.lr = 1}).step();
  }
}

TEST(FineTuning, AFrozenBaseCostsNoGradientsAndUnderZeroNoTraffic) {
  constexpr std::int64_t adapters = 4 * depth * 2 * 2 * width;
  constexpr std::int64_t base = 4 * depth * width * width;
  // On two ranks, a gather and a reduce-scatter each send half of the bytes.
  const std::map<std::string, std::pair<std::int64_t, std::int64_t>> traffic_and_gradients{
      {"ddp", {adapters, adapters}},
      {"zero1", {adapters, adapters}},
      {"zero2", {adapters, adapters / 2}},
      {"fsdp", {base + adapters * 3 / 2, adapters / 2}},
      {"hsdp", {base + adapters * 3 / 2, adapters / 2}}};
  under_every_strategy(2, [&](const std::string& strategy, ProcessGroup& world) {
    const auto model = wrap(strategy, make_adapted(), world);
    const auto [traffic, gradients] = traffic_and_gradients.at(strategy);
    EXPECT_NEAR(train(model, world), traffic, 32);  // and the vote on unused parameters
    EXPECT_EQ(sg::memory_stats().live(sg::MemoryKind::gradients), gradients);
  });
}

TEST(FineTuning, A16BitBaseSharesAUnitWith32BitAdapters) {
  under_every_strategy(4, [](const std::string& strategy, ProcessGroup& world) {
    const auto plain = make_adapted(sg::bfloat16);
    train_alone(plain, 4);
    const auto model = wrap(strategy, make_adapted(sg::bfloat16), world);
    train(model, world);
    const sg::StateDict state = model->state_dict();
    EXPECT_EQ(state.at("0.base.weight").dtype(), sg::bfloat16);
    EXPECT_EQ(state.at("0.up.weight").dtype(), sg::float32);
    expect_same_state(state, plain->state_dict(), 1e-4);
  });
}

TEST(FineTuning, FreezingAndThawingAfterWrappingMovesTheGradientMemory) {
  under_every_strategy(2, [](const std::string& strategy, ProcessGroup& world) {
    const auto gradient_bytes = [] { return sg::memory_stats().live(sg::MemoryKind::gradients); };
    const auto model = wrap(strategy, make_adapted(), world);
    train(model, world);
    const std::int64_t for_adapters = gradient_bytes();
    const auto train_base = [](const nn::Module& each, bool trained) {
      for (const auto& [name, parameter] : each.named_parameters())
        parameter.requires_grad_(trained || !name.ends_with("base.weight"));
    };
    train_base(*model, true);
    train(model, world);
    EXPECT_GT(gradient_bytes(), 10 * for_adapters);
    train_base(*model, false);
    train(model, world);
    EXPECT_EQ(gradient_bytes(), for_adapters);

    const auto plain = make_adapted();
    for (const bool trained : {false, true, false}) {
      train_base(*plain, trained);
      train_alone(plain, 2);
    }
    expect_same_state(model->state_dict(), plain->state_dict());
  });
}

/// A moving average of the weights, as a user would write it.
struct Average {
  explicit Average(const nn::Module& model) : parameters(model.named_parameters()) {
    for (const auto& [name, parameter] : parameters) state[name] = sg::state_like(parameter);
  }
  void update() const {
    for (const auto& [name, parameter] : parameters)
      state.at(name).local().mul_(0.5).add_(parameter.local(), 0.5);
  }
  sg::StateDict state_dict() const { return state; }
  void load_state_dict(const sg::StateDict& saved) const { sg::load_state(state, saved); }

  nn::NamedTensors parameters;
  sg::StateDict state;
};

TEST(FineTuning, AUsersStateReshardsInACheckpoint) {
  const auto plain = make_stack(2, width);
  const Average expected(*plain);
  expected.update();
  train_alone(plain, 3);
  expected.update();

  const TemporaryFolder folder;
  on_ranks(3, [&](ProcessGroup& world) {
    const dist::FSDP model(make_stack(2, width), world);
    Average average(*model);
    average.update();
    train(model, world);
    average.update();
    dist::Checkpointer checkpoints(world);
    checkpoints.add("average", average);
    checkpoints.save(folder.path(), 2);
  });
  under_every_strategy(4, [&](const std::string& strategy, ProcessGroup& world) {
    const dist::Mesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const auto inner = make_stack(2, width);
    dist::parallelize(*inner, mesh["tp"], {{"blocks.0.layer", dist::TensorSplit::rows}});
    const auto model = wrap(strategy, inner, mesh["dp"]);
    Average average(*model);
    dist::Checkpointer checkpoints(world);
    checkpoints.add("average", average);
    checkpoints.resume(folder.path());
    model->load_state_dict(average.state);
    expect_same_state(model->state_dict(), expected.state);
  });
}

TEST(FineTuning, LoadingAUsersStateChecksNamesAndShapesFirst) {
  const sg::StateDict state{{"a", sg::zeros({2})}, {"b", sg::zeros({3})}};
  const Tensor two = sg::ones({2});
  EXPECT_TRUE(fails_with([&] { sg::load_state(state, {{"a", two}}); }, {"lacks 'b'"}));
  EXPECT_TRUE(fails_with([&] { sg::load_state(state, {{"a", two}, {"b", two}}); }, {"[2]", "[3]"}));
  EXPECT_TRUE(fails_with([&] { sg::load_state(state, {{"c", two}}); }, {"no use for 'c'"}));
  EXPECT_EQ(state.at("a").sum().item(), 0);
  EXPECT_EQ(sg::state_like(two.to(sg::bfloat16)).dtype(), sg::float32);
}

struct Tables : nn::Module {
  explicit Tables(std::int64_t ids) : tokens(add<nn::Embedding>("tokens", ids, 8)) {}

  nn::Handle<nn::Embedding> tokens;
  nn::Handle<nn::Embedding> positions = add<nn::Embedding>("positions", 16, 8);
};

TEST(FineTuning, AnUnevenlySplitTableBesideAWholeOneIsSaved) {
  for (const std::int64_t ids : {2, 7, 17}) {
    const auto make = [&] {
      sg::manual_seed(1);
      return nn::make<Tables>(ids);
    };
    const TemporaryFolder folder;
    under_every_strategy(6, [&](const std::string& strategy, ProcessGroup& world) {
      const dist::Mesh mesh(world, {{"dp", 2}, {"tp", 3}});
      const auto inner = make();
      dist::parallelize(*inner, mesh["tp"], {{"tokens", dist::TensorSplit::vocabulary}});
      const auto model = wrap(strategy, inner, mesh["dp"]);
      dist::Checkpointer saving(world);
      saving.add("model", *model);
      saving.save(folder / strategy, 1);

      const auto whole = nn::make<Tables>(ids);
      dist::Checkpointer loading(world);
      loading.add("model", *whole);
      loading.resume(folder / strategy);
      expect_same_state(whole->state_dict(), make()->state_dict(), 0);
    });
  }
}

}  // namespace
