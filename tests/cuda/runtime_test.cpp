#include <thread>

#include "cuda/gpu.h"
#include "support/gpt_runs.h"

namespace {

using namespace support;
using Gpu = WithCards<1>;
using TwoGpus = WithCards<2>;

TEST_F(Gpu, CopiesAnyLayoutAndDtypeInBothDirections) {
  const sg::Tensor values = sg::arange(24).view({2, 3, 4});
  const sg::Tensor there = values.permute({2, 0, 1}).to(gpu);
  EXPECT_EQ(there.device(), gpu);
  EXPECT_TRUE(identical(there.permute({1, 2, 0}).to(sg::cpu), values));

  const sg::Tensor target = sg::zeros({3, 8}, {.dtype = sg::bfloat16, .device = gpu});
  target.slice(1, 0, 8, 2).copy_(values[0][1]);
  EXPECT_TRUE(close(target[2], sg::tensor({4, 0, 5, 0, 6, 0, 7, 0}), 0));
  EXPECT_EQ(sg::empty({0, 3}).to(gpu).to(sg::cpu).shape(), (sg::Shape{0, 3}));
}

TEST_F(Gpu, AnUploadsSourceMayChangeAtOnceEvenWhenThePinnedBuffersWrapAround) {
  const sg::Tensor host = sg::empty({3 << 20});  // 12 MiB
  std::vector<sg::Tensor> copies;
  copies.reserve(7);
  for (int i = 0; i < 7; ++i) copies.push_back(host.fill_(i).to(gpu));
  for (int i = 0; i < 7; ++i) EXPECT_TRUE(sg::all(copies[i].to(sg::cpu) == i).item<bool>()) << i;
}

TEST_F(Gpu, CountsItsMemoryAndSaysWhatIsHeldWhenItRunsOut) {
  const std::int64_t before = sg::memory_stats(gpu).live_bytes;
  const sg::Tensor held = sg::ones({1000}, {.device = gpu});
  EXPECT_EQ(sg::memory_stats(gpu).live_bytes, before + 4000);
  EXPECT_TRUE(fails_with(
      [] { sg::empty({std::int64_t{1} << 40}, {.device = gpu}); },
      {"out of memory on cuda:0", "4398046511104 bytes", std::to_string(before + 4000) + " live"}));
  EXPECT_EQ(held.sum().item(), 1000);
}

TEST_F(Gpu, ABadIndexThrowsAtTheNextReadAndOnlyOnce) {
  const sg::Tensor table = sg::ones({5, 2}, {.device = gpu});
  const sg::Tensor rows = sg::embedding(sg::tensor({1, 7}).to(gpu), table);
  EXPECT_TRUE(
      fails_with([&] { rows.to(sg::cpu); }, {"embedding: index 7 is out of range for size 5"}));
  EXPECT_EQ(table.sum().item(), 10);
}

TEST_F(Gpu, ATensorPassesBetweenThreads) {
  sg::Tensor made;
  std::thread([&] { made = sg::full({100}, 2.0, {.device = gpu}) * 3; }).join();
  EXPECT_EQ(made.sum().item(), 600);
}

TEST_F(Gpu, NamesADeviceThatIsNotThere) {
  const int count = sg::cuda::device_count();
  EXPECT_TRUE(fails_with([&] { sg::ones({1}, {.device = sg::cuda::device(count)}); },
                         {"has " + std::to_string(count) + " CUDA devices"}));
}

TEST_F(TwoGpus, BackwardCrossesDevices) {
  const sg::Tensor x = sg::tensor({1.0, 2.0, 3.0}, {.requires_grad = true});
  const sg::Tensor first = x.to(gpu) * 2;
  const sg::Tensor second = first.to(sg::cuda::device(1));
  (second * second).sum().to(gpu).add_(first.sum()).backward();
  EXPECT_TRUE(identical(x.grad(), sg::tensor({10.0, 18.0, 26.0})));
}

/// Six scaled steps, of which the first and the fourth overflow.
template <class Optimizer>
sg::StateDict scaled_run(sg::Device device, const auto& options) {
  const auto model = make_stack(2, 5);
  model->to(device);
  Optimizer optimizer(model.parameters(), options);
  sg::optim::GradScaler scaler({.init_scale = 64, .growth_interval = 2});
  for (int step = 0; step < 6; ++step) {
    optimizer.zero_grad();
    scaler.scale(model(input_of(step, 5).to(device)).sum() * (step % 3 == 0 ? INFINITY : 1))
        .backward();
    scaler.unscale_(optimizer);
    sg::optim::clip_grad_norm_(model.parameters(), 2);
    scaler.step(optimizer);
    scaler.update();
    EXPECT_EQ(scaler.skipped(), step % 3 == 0);
  }
  sg::StateDict state = model->state_dict();
  state.merge(optimizer.state_dict());
  state.merge(scaler.state_dict());
  return state;
}

TEST_F(Gpu, SkipsOverflowedStepsAsTheCpuDoes) {
  using namespace sg::optim;
  const AdamOptions adam{.lr = 0.1};
  expect_same_state(scaled_run<AdamW>(gpu, adam), scaled_run<AdamW>(sg::cpu, adam), 1e-4);
  const SGDOptions sgd{.lr = 0.1, .momentum = 0.9, .dampening = 0.5, .weight_decay = 0.1};
  expect_same_state(scaled_run<SGD>(gpu, sgd), scaled_run<SGD>(sg::cpu, sgd), 1e-4);
}

TEST(NoGpu, TheCpuWorksWithoutTheVendorsLibrariesAndCudaIsRefused) {
  if (sg::cuda::is_available()) GTEST_SKIP() << "needs a machine without a CUDA device";
  EXPECT_EQ(sg::matmul(sg::ones({2, 3}), sg::ones({3})).sum().item(), 6);
  const std::string libraries = read_file("/proc/self/maps");
  EXPECT_THAT(libraries, testing::HasSubstr("libdnnl"));
  EXPECT_THAT(libraries, testing::Not(testing::HasSubstr("libcublas")));
  const Outcome outcome = run(small_model() + Words{"--device", "cuda"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, testing::HasSubstr("device cuda:0: CUDA is not available"));
}

}  // namespace
