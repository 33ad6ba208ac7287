#include "cuda/gpu.h"
#include "distributed/wrapping.h"

namespace {

using namespace support;
using TwoGpus = WithCards<2>;

/// The weights after two steps of Muon on adapters, and after merging those.
sg::StateDict tuned(const std::string& strategy, bool on_gpu, bool bf16) {
  sg::StateDict weights;
  const auto body = [&](sg::dist::ProcessGroup& world) {
    const sg::Device device = on_gpu ? sg::cuda::device(world.rank()) : sg::cpu;
    const auto stack = make_stack(2, 8);
    sg::nn::add_lora(*stack, {.rank = 2});
    stack->to(device);
    stack->scale.requires_grad_();
    const auto model = wrap(strategy, stack, world);
    std::vector<sg::Tensor> factors;
    for (const sg::nn::Adapter& adapter : sg::nn::adapters_of(*model))
      factors.insert(factors.end(), {adapter.a, adapter.b});
    sg::optim::Muon optimizer(factors, {.lr = 0.05, .bf16 = bf16});
    optimizer.add_adamw_group({model->scale}, {});
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      sg::sin(model(input_of(world.rank(), 8).to(device))).sum().backward();
      optimizer.step();
    }
    sg::nn::merge_lora(*model);
    for (const auto& [name, tensor] : model->state_dict()) {
      if (world.rank() == 0) weights[name] = tensor.to(sg::cpu);
    }
  };
  sg::dist::spawn(
      body, {.ranks = 2, .backend = on_gpu ? sg::dist::Backend::nccl : sg::dist::Backend::threads});
  return weights;
}

TEST_F(TwoGpus, LoraAndMuonGiveTheCpusWeights) {
  const sg::StateDict expected = tuned("ddp", false, false);
  for (const char* strategy : {"ddp", "fsdp"}) {
    SCOPED_TRACE(strategy);
    expect_same_state(tuned(strategy, true, false), expected, 1e-4);
    expect_same_state(tuned(strategy, true, true), expected, 2e-2);
  }
}

}  // namespace
