#include <dlfcn.h>

#include <cstdlib>
#include <optional>

#include "shardgrad/core/cuda/runtime.h"
#include "shardgrad/kernels/cuda/cuda.h"
#include "shardgrad/kernels/cuda/cudnn_graph.h"
#include "support/checks.h"

#ifdef SHARDGRAD_ASAN
#include <sanitizer/lsan_interface.h>
#endif

namespace {

using namespace sg::kernels::cuda;
using sg::AttentionPath;
using sg::kernels::ConvolutionProblem;
using support::fails_with;
using testing::HasSubstr;

bool cudnn_is_missing(const std::string& reason) {
  return reason.starts_with("this build has no cuDNN") || reason.starts_with("CUDA: cannot load");
}

// The real cuDNN checks the product's graphs against the description of a card.

CudnnTarget described_card(int compute_capability) {
  const bool hopper = compute_capability == 90;
  return {compute_capability, nullptr,
          fmt::format(R"({{
    "deviceName": "{}", "deviceVer": {}, "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0,
    "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": {}, "warpSize": 32,
    "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32,
    "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": {}, "reservedSharedMemoryPerBlock": 1024,
    "totalGlobalMem": 85000000000, "l2CacheSize": 41943040,
    "smClockRateKHz": 1410000, "memClockRateKHz": 1593000}})",
                      hopper ? "H100" : "A100", 10 * compute_capability, hopper ? 132 : 108,
                      hopper ? 232448 : 166912)};
}

/// Causal self-attention on the thirds of one projection, as a transformer runs it.
AttentionLayout packed(const sg::Shape& shape, sg::DType dtype = sg::bfloat16) {
  HeadsLayout third = HeadsLayout::by_position(shape);
  third.strides[0] *= 3;
  third.strides[2] *= 3;
  return {dtype, third, third, third, 0.125F, true};
}

std::string refusal(const CudnnTarget& card, const auto&... graph) {
#ifdef SHARDGRAD_ASAN
  // cuDNN loads and unloads a library that leaves its C++ runtime's exception pool behind.
  const __lsan::ScopedDisabler ignore_leaks;
#endif
  try {
    // cuDNN's checks want the driver's library. The toolkit's stub of it will do.
    if (dlopen("libcuda.so.1", RTLD_NOW) == nullptr)
      const sg::detail::VendorLibrary stub("stubs/libcuda.so", "cuInit");
    CudnnGraph::make(card, graph...);
    return "";
  } catch (const sg::Error& error) {
    return error.what();
  }
}

class CudnnGraphs : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    const std::string reason = refusal(card(), packed({1, 1, 64, 64}), AttentionPass::forward);
    if (cudnn_is_missing(reason)) GTEST_SKIP() << reason;
  }

  static CudnnTarget card() { return described_card(GetParam()); }

  static void expect_supported(const AttentionLayout& layout) {
    for (const AttentionPass pass :
         {AttentionPass::forward, AttentionPass::backward, AttentionPass::deterministic_backward}) {
      EXPECT_EQ(refusal(card(), layout, pass), "")
          << "pass " << static_cast<int>(pass) << " for " << layout.query.shape;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Sm, CudnnGraphs, testing::Values(80, 90),
                         testing::PrintToStringParamName());

TEST_P(CudnnGraphs, SupportGpt2) {
  expect_supported(packed({16, 12, 1024, 64}));
  expect_supported(packed({16, 12, 1024, 64}, sg::float16));
}

TEST_P(CudnnGraphs, SupportOddLengthsAndSmallHeads) {
  expect_supported(packed({1, 1, 2, 8}));
  expect_supported(packed({3, 5, 77, 40}));
}

TEST_P(CudnnGraphs, SupportSharedHeadsAndOtherKeysThanQueries) {
  const auto contiguous = [](const sg::Shape& shape) {
    return HeadsLayout{shape, sg::detail::contiguous_strides(shape)};
  };
  for (const bool causal : {false, true}) {
    expect_supported({sg::bfloat16, contiguous({2, 8, 100, 128}), contiguous({2, 2, 260, 128}),
                      contiguous({2, 2, 260, 64}), 0.1F, causal});
  }
}

TEST_P(CudnnGraphs, RefuseWhatCudnnCannotRun) {
  EXPECT_THAT(refusal(card(), packed({2, 4, 64, 20}), AttentionPass::forward),
              HasSubstr("multiple of 8"));
  EXPECT_THAT(refusal(card(), packed({2, 4, 64, 264}), AttentionPass::backward),
              HasSubstr("backward graph is not supported"));
  EXPECT_EQ(refusal(card(), packed({2, 4, 64, 256}), AttentionPass::backward).empty(),
            GetParam() == 90);
}

TEST_P(CudnnGraphs, AreJudgedByTheLibraryAndNotOnlyByItsFrontEnd) {
  CudnnTarget volta = described_card(70);
  volta.compute_capability = GetParam();  // which is all that the front end looks at
  EXPECT_THAT(refusal(volta, packed({2, 4, 64, 64}), AttentionPass::forward),
              HasSubstr("No valid engine"));
}

/// Square images and kernels, with the padding that keeps the size at a stride of 1.
ConvolutionProblem convolution(sg::DType dtype, std::int64_t in_channels, std::int64_t out_channels,
                               std::int64_t size, std::int64_t taps, std::int64_t stride = 1,
                               std::int64_t groups = 1) {
  const sg::kernels::Slide slide{size, taps, stride, taps / 2, 1, (size - 1) / stride + 1};
  return {dtype, 32, in_channels, out_channels, groups, {slide, slide}};
}

TEST_P(CudnnGraphs, SupportCommonConvolutionsWithDeterministicEngines) {
  using enum sg::kernels::ConvolutionPass;
  for (const sg::DType dtype : {sg::float32, sg::bfloat16, sg::float16}) {
    for (const ConvolutionProblem& problem :
         {convolution(dtype, 1, 16, 28, 3), convolution(dtype, 3, 64, 224, 7, 2),
          convolution(dtype, 64, 128, 56, 1, 2), convolution(dtype, 96, 96, 14, 3, 1, 96)}) {
      for (const auto pass : {out, x_grad, weight_grad}) {
        EXPECT_EQ(refusal(card(), problem, pass, false), "")
            << "pass " << static_cast<int>(pass) << " for " << problem.weight_shape() << " in "
            << dtype;
      }
    }
  }
}

TEST_P(CudnnGraphs, RefuseAConvolutionWhoseSizesDisagree) {
  ConvolutionProblem problem = convolution(sg::float32, 8, 8, 28, 3);
  ++problem.windows.rows.outputs;
  EXPECT_NE(refusal(card(), problem, sg::kernels::ConvolutionPass::out, false), "");
}

// The choice of a path.

class AttentionPaths : public testing::Test {
 protected:
  void SetUp() override {
    if (const char* value = std::getenv(variable)) outer_ = value;
    unsetenv(variable);
  }
  void TearDown() override { outer_ ? setenv(variable, outer_->c_str(), 1) : unsetenv(variable); }

  static sg::Tensor attend(const sg::Tensor& x, const sg::AttentionOptions& options = {}) {
    return sg::scaled_dot_product_attention(x, x, x, options);
  }

  /// Automatic calls take our own path for `reason`, and asking for cuDNN throws it.
  static void expect_objection(const sg::Tensor& x, sg::AttentionOptions options,
                               const char* reason) {
    attend(x, options);
    EXPECT_EQ(sg::last_attention_choice().path, AttentionPath::own);
    EXPECT_THAT(sg::last_attention_choice().reason, HasSubstr(reason));
    options.path = AttentionPath::cudnn;
    EXPECT_TRUE(fails_with([&] { attend(x, options); }, {"cuDNN was asked for", reason}));
  }

  static constexpr const char* variable = "SHARDGRAD_ATTENTION";

 private:
  std::optional<std::string> outer_;
};

TEST_F(AttentionPaths, TheCpuHasOnlyItsOwn) {
  const sg::Tensor x = sg::randn({1, 2, 4, 8});
  expect_objection(x, {}, "not on a CUDA device");
  expect_objection(x, {.attn_mask = sg::zeros({4, 4}).requires_grad_()}, "mask needs a gradient");
}

TEST_F(AttentionPaths, TheEnvironmentDecidesWhatTheCallLeavesOpen) {
  const sg::Tensor x = sg::randn({1, 2, 4, 8});
  setenv(variable, "own", 1);
  attend(x);
  EXPECT_THAT(sg::last_attention_choice().reason, HasSubstr("asked for"));
  setenv(variable, "cudnn", 1);
  EXPECT_TRUE(fails_with([&] { attend(x); }, {"cuDNN was asked for"}));
  EXPECT_NO_THROW(attend(x, {.path = AttentionPath::own}));
  setenv(variable, "flash", 1);
  EXPECT_TRUE(fails_with([&] { attend(x); }, {variable, "automatic, cudnn or own", "flash"}));
}

class CudaAttentionPaths : public AttentionPaths {
 protected:
  void SetUp() override {
    AttentionPaths::SetUp();
    if (!sg::cuda::is_available()) GTEST_SKIP() << "there is no CUDA device";
  }

  static sg::Tensor random(const sg::Shape& shape, sg::DType dtype = sg::bfloat16) {
    return sg::randn(shape).to(dtype).to(sg::cuda::device());
  }
};

TEST_F(CudaAttentionPaths, CudnnSaysWhatItCannotDo) {
  const sg::Tensor x = random({1, 2, 4, 8});
  expect_objection(x.to(sg::float32), {}, "not float32");
  expect_objection(x, {.dropout_p = 0.5}, "dropout");
  expect_objection(x, {.attn_mask = random({4, 4})}, "mask");
  expect_objection(x, {.scale = -1}, "scale");
  expect_objection(random({1, 2, 1, 8}), {}, "more than one query");
  expect_objection(random({0, 2, 4, 8}), {}, "empty");
  expect_objection(random({1, 2, 4, 6}), {}, "");  // the reason depends on the machine
}

// cuDNN against our own path, which needs a real card.

class CudnnOnACard : public CudaAttentionPaths {
 protected:
  using Inputs = std::array<sg::Tensor, 3>;

  void SetUp() override {
    CudaAttentionPaths::SetUp();
    if (IsSkipped()) return;
    attend(random({1, 2, 64, 64}));
    // Only its absence, or the simulator, excuses cuDNN; any other objection fails the tests.
    const sg::AttentionChoice choice = sg::last_attention_choice();
    const bool simulated = sg::cuda::get_device_name().starts_with("Simulated");
    ASSERT_FALSE(simulated && choice.path == AttentionPath::cudnn);
    if (simulated || cudnn_is_missing(choice.reason)) GTEST_SKIP() << choice.reason;
  }

  /// The output and the three gradients. Without `grad`, that of a sum, which repeats one element.
  static std::vector<sg::Tensor> results(Inputs inputs, const sg::Tensor& grad,
                                         sg::AttentionOptions options, AttentionPath path) {
    for (sg::Tensor& x : inputs) x = x.detach().requires_grad_();
    options.path = path;
    const auto& [query, key, value] = inputs;
    const sg::Tensor out = sg::scaled_dot_product_attention(query, key, value, options);
    grad.defined() ? out.backward(grad) : sg::sum(out).backward();
    return {out.detach().to(sg::cpu), query.grad().to(sg::cpu), key.grad().to(sg::cpu),
            value.grad().to(sg::cpu)};
  }

  static void expect_same_as_own(const Inputs& inputs, const sg::AttentionOptions& options) {
    sg::Shape shape = inputs[0].shape();
    shape[-1] = inputs[2].size(-1);
    const sg::DType dtype = inputs[0].dtype();
    for (const sg::Tensor& grad : {random(shape, dtype), sg::Tensor()}) {
      const auto actual = results(inputs, grad, options, AttentionPath::cudnn);
      const auto expected = results(inputs, grad, options, AttentionPath::own);
      for (std::size_t i = 0; i < actual.size(); ++i) {
        EXPECT_TRUE(support::close(actual[i], expected[i], dtype == sg::float16 ? 1e-2 : 6e-2))
            << "result " << i << " for " << shape << " in " << dtype;
      }
    }
  }

  static Inputs thirds(std::int64_t positions, sg::DType dtype) {
    const sg::Tensor x = random({2, positions, 3, 4, 64}, dtype).permute({2, 0, 3, 1, 4});
    return {x.select(0, 0), x.select(0, 1), x.select(0, 2)};
  }
};

TEST_F(CudnnOnACard, MatchesOurOwnPathOnAPackedProjection) {
  expect_same_as_own(thirds(256, sg::bfloat16), {.is_causal = true});
  expect_same_as_own(thirds(77, sg::float16), {.scale = 0.1});
}

TEST_F(CudnnOnACard, MatchesOurOwnPathWithSharedHeadsAndMoreKeys) {
  expect_same_as_own({random({2, 4, 40, 64}), random({2, 2, 72, 64}), random({2, 2, 72, 32})},
                     {.is_causal = true, .enable_gqa = true});
}

TEST_F(CudnnOnACard, MatchesOurOwnPathOnViewsThatItMustCopy) {
  expect_same_as_own(
      {random({2, 2, 48, 33}).slice(3, 1, 33), random({2, 2, 32, 48}).transpose(2, 3),
       random({1, 2, 48, 32}).expand({2, 2, 48, 32})},
      {});
}

// The op table and the tests of conv2d compare its values.
TEST_F(CudnnOnACard, TakesConvolutions) {
  for (const sg::DType dtype : {sg::float32, sg::bfloat16})
    EXPECT_EQ(cudnn_objection(Gpu::of(sg::cuda::device()), convolution(dtype, 16, 32, 14, 3)), "");
}

TEST_F(CudnnOnACard, IsChosenAutomaticallyAndRepeatsBitForBit) {
  const Inputs inputs = thirds(512, sg::bfloat16);
  const sg::Tensor grad = random(inputs[0].shape());
  const auto first = results(inputs, grad, {.is_causal = true}, AttentionPath::automatic);
  EXPECT_EQ(sg::last_attention_choice().path, AttentionPath::cudnn);
  const auto second = results(inputs, grad, {.is_causal = true}, AttentionPath::automatic);
  for (std::size_t i = 0; i < first.size(); ++i)
    EXPECT_TRUE(support::identical(first[i], second[i])) << "result " << i;
}

}  // namespace
