// The optimizer's state on the host, and split positions on cards.

#include "cuda/gpu.h"
#include "support/gpt_runs.h"

namespace {

using namespace support;
using sg::Tensor;

using Offload = WithCards<1>;
using TwoCards = WithCards<2>;

sg::nn::Handle<Stack> stack_on(sg::Device device, std::int64_t width = 5) {
  auto model = make_stack(2, width);
  model->to(device);
  return model;
}

/// Steps between which the program changes gradients and weights in every way that it may.
sg::StateDict meddled_steps(bool offloads, sg::DType dtype, const auto& make_optimizer) {
  const auto model = stack_on(gpu);
  model->to(dtype);
  const std::unique_ptr<sg::optim::Optimizer> optimizer = make_optimizer(*model);
  for (int step = 0; step < 5; ++step) {
    if (offloads && step == 1) optimizer->offload();
    optimizer->zero_grad();
    for (int part = 0; part <= step % 2; ++part)
      sg::sin(model(input_of(part, 5).to(dtype).to(gpu))).sum().backward();
    sg::optim::clip_grad_norm_(model.parameters(), 0.5);
    if (step == 2) model->scale.grad().mul_(-3);
    if (step == 3) sg::nn::init::ones_(model->scale);
    if (step == 3) optimizer->load_state_dict(sg::snapshot(optimizer->state_dict()));
    optimizer->step();
  }
  sg::StateDict state = sg::snapshot(model->state_dict());
  state.merge(sg::snapshot(optimizer->state_dict()));
  for (auto& [name, tensor] : state) tensor = tensor.to(sg::cpu);
  return state;
}

TEST_F(Offload, GivesTheUpdatesOfTheCard) {
  using namespace sg::optim;
  const auto adam = [](const Stack& model) {
    return std::make_unique<AdamW>(model.parameters(), AdamOptions{.lr = 0.1});
  };
  const auto sgd = [](const Stack& model) {
    return std::make_unique<SGD>(model.parameters(), SGDOptions{.lr = 0.1, .momentum = 0.5});
  };
  expect_same_state(meddled_steps(true, sg::float32, adam),
                    meddled_steps(false, sg::float32, adam));
  expect_same_state(meddled_steps(true, sg::float32, sgd), meddled_steps(false, sg::float32, sgd));
  expect_same_state(meddled_steps(true, sg::bfloat16, adam),
                    meddled_steps(false, sg::bfloat16, adam), 2e-2);
}

TEST_F(Offload, LeavesEightBytesAParameterOnTheCard) {
  const auto bytes_per_parameter = [](bool offloads) {
    const std::int64_t before = sg::memory_stats(gpu).live_bytes;
    sg::reset_peak_memory_stats(gpu);
    const auto model = stack_on(gpu, 128);
    sg::optim::AdamW optimizer(model.parameters());
    if (offloads) optimizer.offload();
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      model(input_of(0, 128).to(gpu)).sum().backward();
      optimizer.step();
    }
    return static_cast<double>(sg::memory_stats(gpu).peak_bytes - before) / (128 + 2 * 128 * 129);
  };
  EXPECT_NEAR(bytes_per_parameter(false), 16, 0.3);
  EXPECT_NEAR(bytes_per_parameter(true), 8, 0.3);
}

TEST_F(Offload, RefusesAnOptimizerThatDoesNotKnowOfIt) {
  struct Own : sg::optim::Optimizer {
    Own() : Optimizer({}) {}
    void step() override {}
  };
  EXPECT_TRUE(fails_with([] { Own().offload(); }, {"--offload", "can_offload"}));
}

Words short_run(const std::string& flags) {
  return small_model() + words_of(
                             "--layers 1 --context 7 --batch 3 --steps 3 --dropout 0.1 --clip 0.5 "
                             "--val-fraction 0.01 --sample 2 " +
                             flags);
}

TEST_F(TwoCards, OffloadedRunsMatchTheCpu) {
  for (const std::string flags : {"--optimizer muon --accumulate 2", "--strategy fsdp --ranks 2"}) {
    SCOPED_TRACE(flags);
    expect_same_run(train(short_run(flags + " --device cuda --offload")), train(short_run(flags)),
                    1e-4);
  }
}

TEST_F(TwoCards, SplitPositionsMatchTheCpu) {
  const std::string llama = "--arch llama --kv-heads 2 ";
  const std::vector<nlohmann::json> alone = train(short_run(llama));
  for (const std::string flags : {"--cp 2 --strategy fsdp", "--tp 2 --sequence-parallel"}) {
    SCOPED_TRACE(flags);
    expect_same_run(train(short_run(llama + flags + " --ranks 2 --device cuda")), alone, 1e-4);
  }
}

}  // namespace
