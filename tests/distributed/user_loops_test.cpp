// What users' own loops do with a wrapped model: replace parts, keep gradients, add hooks,
// recompute, catch errors and keep the best weights.

#include "distributed/wrapping.h"

namespace {

using namespace support;
namespace dist = sg::dist;
namespace nn = sg::nn;
using dist::ProcessGroup;
using sg::Tensor;
using Model = nn::Handle<Stack>;

constexpr std::int64_t width = 6;

void backward_on_own_batch(const Model& model, const ProcessGroup& world, int step = 0) {
  model(input_of(world.rank() + 10 * step, width)).sum().backward();
}

void backward_on_all_batches(const Model& plain, const ProcessGroup& world, int step = 0) {
  mean_over_ranks(world.size(), [&](int rank) {
    return plain(input_of(rank + 10 * step, width)).sum();
  }).backward();
}

void expect_same_gradients(const nn::Module& model, const nn::Module& plain) {
  for (std::size_t i = 0; i < plain.parameters().size(); ++i) {
    const Tensor grad = model.parameters()[i].grad();
    ASSERT_EQ(grad.defined(), plain.parameters()[i].grad().defined()) << i;
    if (!grad.defined()) continue;
    EXPECT_TRUE(close(grad.full_tensor(), plain.parameters()[i].grad())) << i;
  }
}

std::int64_t gathered_bytes() { return sg::memory_stats().live(sg::MemoryKind::gathered); }

TEST(UserLoops, APartReplacedOrAddedAfterWrappingIsRefused) {
  const std::vector<std::function<void(Stack&)>> changes{
      [](Stack& model) { (*model.blocks)[0]->layer->bias = sg::ones({width}).requires_grad_(); },
      [](Stack& model) { (*model.blocks)[0]->layer = nn::make<nn::Linear>(width, width); },
      [](Stack& model) { model.blocks->append(nn::make<Block>(width)); }};
  under_every_strategy(2, [&](const std::string& strategy, ProcessGroup& world) {
    for (const auto& change : changes) {
      const auto model = wrap(strategy, make_stack(2, width), world);
      backward_on_own_batch(model, world);
      change(*model);
      EXPECT_TRUE(fails_with([&] { model(input_of(0, width)); },
                             {"blocks.", "after the model was wrapped"}));
      EXPECT_TRUE(fails_with([&] { (*model->blocks)[1](input_of(0, width)).sum().backward(); },
                             {"after the model was wrapped"}));
    }
  });
  on_ranks(2, [&](ProcessGroup& world) {
    for (const auto& change : changes) {
      const auto model = make_stack(2, width);
      dist::Pipeline pipeline(world);
      pipeline.partition(*model, {.before = {"scale"}, .blocks = "blocks"});
      change(*model);
      EXPECT_TRUE(fails_with([&] { pipeline.step(dist::Parallel(model), 1, {}); },
                             {"Pipeline", "after the model was wrapped"}));
    }
  });
}

TEST(UserLoops, WeightsThatAreNotTrainedMayBeSwappedInUnderDdp) {
  on_ranks(2, [](ProcessGroup& world) {
    const auto plain = make_stack(2, width);
    const dist::DDP model(make_stack(2, width), world);
    plain->scale = model->scale = sg::full({width}, 2.0);
    backward_on_all_batches(plain, world);
    backward_on_own_batch(model, world);
    expect_same_gradients(*model, *plain);
  });
}

TEST(UserLoops, APlainHandleRunsTheStrategy) {
  on_ranks(2, [](ProcessGroup& world) {
    const dist::FSDP model(nn::make<nn::Linear>(width, 2), world,
                           {.mixed_precision = {.param_dtype = sg::bfloat16}});
    const nn::Handle<nn::Linear>& handle = model;
    EXPECT_EQ(handle(input_of(0, width)).dtype(), sg::bfloat16);
    EXPECT_TRUE(identical(handle(input_of(0, width)), model(input_of(0, width))));
    const auto accumulating = dist::Parallel(handle).no_sync();
    EXPECT_FALSE(model.syncs());
  });
}

TEST(UserLoops, AKeptGradientKeepsItsValues) {
  under_every_strategy(4, [](const std::string& strategy, ProcessGroup& world) {
    const auto model = wrap(strategy, make_stack(2, width), world);
    const Tensor& weight = (*model->blocks)[0]->layer->weight;
    backward_on_own_batch(model, world);
    const Tensor kept = weight.grad();
    const Tensor kept_view = model->scale.grad().flatten();
    backward_on_own_batch(model, world, 1);
    EXPECT_TRUE(identical(kept, weight.grad())) << "it follows accumulation, as on one rank";

    const Tensor values = kept.clone();
    const Tensor view_values = kept_view.clone();
    model->zero_grad();
    backward_on_own_batch(model, world, 2);
    EXPECT_TRUE(identical(kept, values));
    EXPECT_TRUE(identical(kept_view, view_values));

    const auto plain = make_stack(2, width);
    backward_on_all_batches(plain, world, 2);
    expect_same_gradients(*model, *plain);
  });
}

TEST(UserLoops, DroppingGradientsThatNobodyKeepsAllocatesNothing) {
  under_every_strategy(2, [](const std::string& strategy, ProcessGroup& world) {
    const auto model = wrap(strategy, make_stack(2, width), world);
    backward_on_own_batch(model, world);
    sg::optim::clip_grad_norm_(model.parameters(), 1);
    world.barrier();
    sg::reset_peak_memory_stats();
    const std::int64_t before = sg::memory_stats().live_bytes;
    model->zero_grad();
    EXPECT_LE(sg::memory_stats().peak_bytes, before);
  });
}

TEST(UserLoops, AHookSeesTheAveragedGradientAndMayStepWithIt) {
  const auto step_in_hooks = [](const Model& model, int* calls) {
    for (const Tensor& parameter : model.parameters()) {
      // A pointer, since a hook that held its own parameter would keep it alive for ever.
      parameter.register_post_accumulate_grad_hook([owner = &*model, calls, i = (*calls)++] {
        const Tensor own = owner->parameters()[i];
        own.local().add_(sg::clamp(own.grad(), -0.5, 0.5), -0.1);
        own.set_grad({});
        ++*calls;
      });
    }
    model->route = {0, 2};
  };
  under_every_strategy(4, [&](const std::string& strategy, ProcessGroup& world) {
    for (const bool before_wrapping : {false, true}) {
      int expected_calls = 0;
      int calls = 0;
      const auto plain = make_stack(3, width);
      const auto inner = make_stack(3, width);
      step_in_hooks(plain, &expected_calls);
      if (before_wrapping) step_in_hooks(inner, &calls);
      const auto model = wrap(strategy, inner, world);
      if (!before_wrapping) step_in_hooks(inner, &calls);
      for (int step = 0; step < 2; ++step) {
        backward_on_all_batches(plain, world, step);
        backward_on_own_batch(model, world, step);
      }
      EXPECT_EQ(calls, expected_calls);
      expect_same_state(model->state_dict(), plain->state_dict());
    }
  });
}

struct Wide : nn::Module {
  Tensor forward(const dist::Stage& stage, Tensor x) const {
    if (stage.first) x = x * gain + down(sg::tanh(up(x)));
    for (std::int64_t i = 0; i < blocks->size(); ++i) {
      if (stage.has(i)) x = (*blocks)[i](x);
    }
    return stage.last ? sg::sin(x * gain).mean() : x;
  }

  Tensor& gain = add_parameter("gain", sg::ones({width}));
  nn::Handle<nn::Linear> up = add<nn::Linear>("up", width, 8);
  nn::Handle<nn::Linear> down = add<nn::Linear>("down", 8, width);
  nn::Handle<nn::ModuleList<Block>> blocks = add<nn::ModuleList<Block>>("blocks", 2, width);
};

nn::Handle<Wide> make_wide() {
  sg::manual_seed(3);
  return nn::make<Wide>();
}

const dist::TensorPlan wide_plan{{"up", dist::TensorSplit::columns},
                                 {"down", dist::TensorSplit::rows}};

TEST(UserLoops, GradientsGatherAndSnapshotsRestoreUnderEveryMix) {
  under_every_strategy(8, [&](const std::string& strategy, ProcessGroup& world) {
    const auto plain = make_wide();
    mean_over_ranks(2, [&](int rank) {
      return plain(dist::Stage{}, input_of(rank, width));
    }).backward();

    const dist::Mesh mesh(world, {{"pp", 2}, {"dp", 2}, {"tp", 2}});
    const auto inner = make_wide();
    dist::parallelize(*inner, mesh["tp"], wide_plan);
    dist::Pipeline pipeline(mesh["pp"]);
    pipeline.partition(*inner,
                       {.before = {"gain", "up", "down"}, .blocks = "blocks", .after = {"gain"}});
    const auto model = wrap(strategy, inner, mesh["dp"]);
    pipeline.step(model, 1, [&](std::int64_t, const Tensor& input) {
      return model(pipeline.stage(), input.defined() ? input : input_of(mesh["dp"].rank(), width));
    });
    expect_same_gradients(*model, *plain);
    EXPECT_EQ((model->down->weight.grad() * 2).shape(), model->down->weight.local().shape());

    for (const sg::StateDict& best :
         {sg::snapshot(model->state_dict()), sg::snapshot(model->sharded_state_dict())}) {
      sg::optim::SGD(model.parameters(), {.lr = 1}).step();
      model->load_state_dict(best);
      expect_same_state(model->state_dict(), plain->state_dict(), 0);
    }
  });
}

TEST(UserLoops, TheGradientOfASplitActivationIsSplitLikeIt) {
  const auto gradient_of_shift = [](const nn::Handle<Wide>& model) {
    const Tensor hidden = model->up(input_of(0, width));
    const Tensor shift = sg::zeros_like(hidden).requires_grad_();
    sg::sin(model->down(hidden + shift)).sum().backward();
    return shift.grad();
  };
  on_ranks(2, [&](ProcessGroup& world) {
    const auto model = make_wide();
    dist::parallelize(*model, world, wide_plan);
    EXPECT_TRUE(close(gradient_of_shift(model).full_tensor(), gradient_of_shift(make_wide())));
  });
}

TEST(UserLoops, GatheringAParameterSendsOnlyTheOwnPart) {
  on_ranks(4, [](ProcessGroup& world) {
    const dist::FSDP model(nn::make<nn::Linear>(64, 64, false), world);
    world.barrier();
    const dist::CommStats before = world.stats();
    model->weight.full_tensor();
    EXPECT_EQ(world.stats().all_reduces, before.all_reduces);
    EXPECT_NEAR(world.stats().bytes_sent - before.bytes_sent, 3 * 64 * 16 * 4, 100);
  });
}

TEST(UserLoops, GradReleasesEachUnitAsItGoes) {
  on_ranks(2, [](ProcessGroup& world) {
    const auto plain = make_stack(8, 32);
    const dist::FSDP model(make_stack(8, 32), world);
    const Tensor x = input_of(world.rank(), 32).requires_grad_();
    std::int64_t most = 0;
    for (const auto& block : *model->blocks) {
      block->layer->register_forward_hook([&](std::vector<Tensor>& outputs) {
        outputs[0].register_hook([&](const Tensor&) {
          most = std::max(most, gathered_bytes());
          return Tensor();
        });
      });
    }
    EXPECT_TRUE(close(sg::autograd::grad({model(x).sum()}, {x})[0],
                      sg::autograd::grad({plain(x).sum()}, {x})[0]));
    EXPECT_EQ(most, 4 * (2 * (32 * 32 + 32) + 32)) << "two blocks and the root";
    EXPECT_EQ(gathered_bytes(), 0);

    model(input_of(0, 32)).sum().backward();
    plain(input_of(0, 32)).sum().backward();
    expect_same_gradients(*model, *plain);
  });
}

/// Throws from the middle of a block's backward, and catches that.
void backward_that_throws(const Model& model, std::int64_t block) {
  const sg::HookHandle hook =
      (*model->blocks)[block]->layer->register_forward_hook([](std::vector<Tensor>& outputs) {
        outputs[0].register_hook([](const Tensor&) -> Tensor { throw sg::Error("on purpose"); });
      });
  EXPECT_TRUE(fails_with([&] { model(input_of(99, width)).sum().backward(); }, {"on purpose"}));
  hook.remove();
}

TEST(UserLoops, OneRankGoesOnAfterABackwardThatThrew) {
  const auto plain = make_stack(3, width);
  const auto model = make_stack(3, width);
  backward_that_throws(model, 1);
  EXPECT_TRUE(sg::is_grad_enabled());
  model->zero_grad();
  for (const Model& each : {plain, model}) each(input_of(0, width)).sum().backward();
  expect_same_gradients(*model, *plain);
}

TEST(UserLoops, EveryStrategyGoesOnAfterABackwardThatThrew) {
  under_every_strategy(4, [](const std::string& strategy, ProcessGroup& world) {
    const auto plain = make_stack(3, width);
    const auto model = wrap(strategy, make_stack(3, width), world);
    for (int step = 0; step < 3; ++step) {
      backward_that_throws(model, step);
      EXPECT_EQ(gathered_bytes(), 0);
      model->zero_grad();
      plain->zero_grad();
      model->route = plain->route = {0, 1 + step % 2};
      backward_on_own_batch(model, world, step);
      backward_on_all_batches(plain, world, step);
      expect_same_gradients(*model, *plain);
      expect_same_state(after_a_step(*model), after_a_step(*plain));
      model->route = {0, 1, 2};
    }
  });
}

/// Recomputation as PyTorch's first `checkpoint` did it: a backward inside a backward.
Tensor recomputed(const nn::Handle<Block>& block, const Tensor& x) {
  sg::autograd::Op op("recomputed", {x});
  op.save({x});
  return op.finish(block(x), [block](sg::autograd::Backward& back) {
    const sg::EnableGrad recording;
    const Tensor input = back.saved(0).detach().requires_grad_();
    block(input).backward(back.grad());
    back.add_grad(0, input.grad());
  });
}

struct Reentrant : Stack {
  using Stack::Stack;
  /// A negative entry of the route stands for a recomputed block, counted from the end.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a handle calls this one
  Tensor forward(const Tensor& input) const {
    Tensor x = input * scale;
    for (const std::int64_t i : route) x = i < 0 ? recomputed((*blocks)[i], x) : (*blocks)[i](x);
    return x;
  }
};

TEST(UserLoops, ABackwardInsideABackwardGivesOneRanksGradients) {
  const std::vector<std::vector<std::int64_t>> routes{{-3, -2, -1}, {0, -2, 2}, {-1, -1, 1},
                                                      {-1, 1, 2},   {2, -1, 0}, {0, -3, 0}};
  const auto make = [] {
    sg::manual_seed(1);
    return nn::make<Reentrant>(3, width);
  };
  under_every_strategy(4, [&](const std::string& strategy, ProcessGroup& world) {
    const auto plain = make();
    const auto model = wrap(strategy, make(), world);
    for (const auto& route : routes) {
      SCOPED_TRACE(testing::PrintToString(route));
      model->route = plain->route = route;
      model->zero_grad();
      plain->zero_grad();
      model(input_of(world.rank(), width)).sum().backward();
      mean_over_ranks(4, [&](int rank) { return plain(input_of(rank, width)).sum(); }).backward();
      expect_same_gradients(*model, *plain);
      EXPECT_EQ(gathered_bytes(), 0);
    }
  });
}

TEST(UserLoops, AShardsGradientMustBeOnItsDevice) {
  on_ranks(2, [](ProcessGroup& world) {
    const auto inner = make_stack(1, width);
    inner->to(sg::Device{.index = 1});
    const dist::FSDP model(inner, world);
    const Tensor grad = sg::ones(model->scale.local().shape());
    EXPECT_TRUE(fails_with([&] { model->scale.set_grad(grad); }, {"set_grad", "cpu:1"}));
    model->scale.set_grad(grad.to(model->scale.device()));
    EXPECT_EQ(model->scale.grad().full_tensor().sum().item(), width);
  });
}

}  // namespace
