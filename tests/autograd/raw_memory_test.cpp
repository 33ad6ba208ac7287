#include <algorithm>
#include <array>

#include "support/checks.h"

#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif

namespace {

using sg::Tensor;
using support::fails_with;
using support::identical;

TEST(DataPtr, PointsAtTheFirstElementOfAView) {
  const Tensor x = sg::arange(12.0).view({3, 4});
  const Tensor column = x.select(1, 2).slice(0, 1);
  EXPECT_EQ(column.data_ptr<float>(), x.data_ptr<float>() + 6);
  EXPECT_EQ(column.data_ptr<const float>()[column.strides()[0]], 10);
  EXPECT_EQ(column.data_ptr(), column.data_ptr<float>());
  *column.data_ptr<float>() = -1;
  EXPECT_EQ(x[1][2].item(), -1);
}

TEST(DataPtr, RefusesAnotherDtypeAndAnUndefinedTensor) {
  EXPECT_TRUE(fails_with([] { sg::ones({2}).data_ptr<double>(); },
                         {"data_ptr: the tensor holds float32, not float64"}));
  EXPECT_TRUE(fails_with([] { Tensor().data_ptr(); }, {"undefined"}));
}

TEST(DataPtr, InitialisesADeferredParameterBeforeItIsWritten) {
  const auto norm = sg::nn::make<sg::nn::LayerNorm>(3);
  norm->weight.data_ptr<float>()[1] = 5;
  EXPECT_TRUE(identical(norm->weight, sg::tensor({1.0, 5.0, 1.0})));
}

TEST(DataPtr, ReadingIsNoWriteButIncrementVersionIs) {
  const Tensor x = sg::tensor({3.0}).requires_grad_();
  const Tensor square = x * x;
  EXPECT_EQ(*x.data_ptr<float>(), 3);
  square.backward({}, {.retain_graph = true});
  EXPECT_EQ(x.grad().item(), 6);
  *x.data_ptr<float>() = 4;
  sg::increment_version(x);
  EXPECT_TRUE(fails_with([&] { square.backward(); }, {"changed in place"}));
}

TEST(DataPtr, ReachesAShardedParameterThroughItsLocalPart) {
  const auto body = [](sg::dist::ProcessGroup& world) {
    const sg::dist::FSDP model(sg::nn::make<sg::nn::Linear>(2, 1), world,
                               {.sharding_strategy = sg::dist::ShardingStrategy::zero2});
    const sg::NoGrad no_grad;
    model(sg::ones({2}));
    EXPECT_TRUE(fails_with([&] { model->weight.data_ptr(); }, {"sharded"}));
    for (const Tensor& parameter : model.parameters()) {
      const Tensor local = parameter.local();
      std::fill_n(local.data_ptr<float>(), local.numel(), 2);
      sg::increment_version(parameter);
    }
    EXPECT_EQ(model(sg::ones({2})).item(), 6);
  };
  sg::dist::spawn(body, {.ranks = 2});
}

TEST(DataPtr, RefusesASplitActivationUntilItsPartIsAskedFor) {
  const auto body = [](sg::dist::ProcessGroup& world) {
    const auto up = sg::nn::make<sg::nn::Linear>(2, 4);
    sg::dist::parallelize(*up, world, {{"", sg::dist::TensorSplit::columns}});
    const Tensor h = up(sg::ones({2}));
    EXPECT_TRUE(fails_with([&] { h.data_ptr<float>(); }, {"data_ptr", "own_part"}));
    EXPECT_EQ(*sg::own_part(h).data_ptr<float>(), sg::make_whole(h)[2 * world.rank()].item());
  };
  sg::dist::spawn(body, {.ranks = 2});
}

TEST(FromBlob, SharesTheCallersMemoryBothWays) {
  std::array<double, 6> values{0, 1, 2, 3, 4, 5};
  const std::int64_t live = sg::memory_stats().live_bytes;
  const Tensor x = sg::from_blob(values.data(), {2, 3});
  EXPECT_EQ(sg::memory_stats().live_bytes, live);
  EXPECT_EQ(x.data_ptr<double>(), values.data());
  values[5] = 50;
  EXPECT_EQ(x.sum().item(), 60);
  x[0].add_(1);
  EXPECT_THAT(values, testing::ElementsAre(1, 2, 3, 3, 4, 50));
}

TEST(FromBlob, TakesStridesAndAnyDtype) {
  std::array<std::int32_t, 7> values{0, 1, 2, 3, 4, 5, 6};
  EXPECT_TRUE(identical(sg::from_blob(values.data(), {2, 3}, {.strides = {{1, 2}}}),
                        sg::tensor({{0, 2, 4}, {1, 3, 5}}).to(sg::int32)));
  std::array<std::uint16_t, 2> bits{0x3F80, 0xC000};
  EXPECT_TRUE(identical(sg::from_blob(bits.data(), {2}, {.dtype = sg::bfloat16}),
                        sg::tensor({1.0, -2.0}).to(sg::bfloat16)));
  float one = 1;
  EXPECT_TRUE(identical(sg::from_blob(static_cast<void*>(&one), {}), sg::tensor(1.0)));
  EXPECT_EQ(sg::from_blob(static_cast<float*>(nullptr), {0, 3}).sum().item(), 0);
}

TEST(FromBlob, IsNeverReusedForAGradient) {
  std::array<float, 3> logits{1, 2, 3};
  sg::cross_entropy(sg::from_blob(logits.data(), {1, 3}, {.requires_grad = true}), sg::tensor({0}))
      .backward();
  EXPECT_THAT(logits, testing::ElementsAre(1, 2, 3));
}

TEST(FromBlob, CallsTheDeleterAfterTheLastViewAndTheGraph) {
  std::array<float, 2> values{3, 4};
  std::vector<void*> deleted;
  const sg::BlobOptions options{.deleter = [&](void* data) { deleted.push_back(data); }};
  const Tensor weight = sg::tensor(1.0).requires_grad_();
  const Tensor product = weight * sg::from_blob(values.data(), {2}, options)[1];
  EXPECT_THAT(deleted, testing::IsEmpty());
  product.backward();
  EXPECT_EQ(weight.grad().item(), 4);
  EXPECT_THAT(deleted, testing::ElementsAre(values.data()));
}

TEST(FromBlob, RefusesBadArgumentsAndThenLeavesTheMemoryAlone) {
  std::array<std::int64_t, 4> values{};
  const auto refuses = [&](auto* data, const sg::Shape& shape, sg::BlobOptions options,
                           std::string_view cause) {
    options.deleter = [](void* /*data*/) { ADD_FAILURE() << "the deleter ran"; };
    EXPECT_TRUE(fails_with([&] { sg::from_blob(data, shape, options); }, {cause}));
  };
  auto* bytes = reinterpret_cast<char*>(values.data());
  refuses(values.data(), {4}, {.dtype = sg::float32}, "the pointer is to int64, not float32");
  refuses(bytes, {4}, {}, "needs a dtype");
  refuses(bytes + 2, {4}, {.dtype = sg::float32}, "aligned to 4 bytes");
  refuses(static_cast<float*>(nullptr), {4}, {}, "the pointer is null");
  refuses(values.data(), {-1}, {}, "from_blob: sizes cannot be negative");
  refuses(values.data(), {2, 2}, {.strides = sg::Shape{1}}, "needs 2 strides");
  refuses(values.data(), {2, 2}, {.strides = {{-2, 1}}}, "not negative, got [-2, 1]");
  refuses(values.data(), {4}, {.strides = sg::Shape{std::int64_t{1} << 62}}, "beyond any memory");
  refuses(values.data(), {4}, {.requires_grad = true}, "floating-point");
  refuses(values.data(), {4}, {.device = sg::cuda::device(99)}, "cuda:99");
}

#ifdef DLPACK_DLL

TEST(DLPack, DescribesAViewAndKeepsItAlive) {
  DLManagedTensor* lent = sg::to_dlpack(sg::arange(6).view({2, 3}).transpose(0, 1).slice(0, 1));
  const DLTensor& seen = lent->dl_tensor;
  EXPECT_EQ(seen.device.device_type, kDLCPU);
  EXPECT_EQ(seen.dtype.code, kDLInt);
  EXPECT_EQ(seen.dtype.bits, 64);
  EXPECT_EQ(sg::Shape(seen.shape, seen.shape + seen.ndim), sg::Shape({2, 2}));
  EXPECT_EQ(static_cast<std::int64_t*>(seen.data)[seen.strides[0] + seen.strides[1]], 5);
  const std::int64_t live = sg::memory_stats().live_bytes;
  lent->deleter(lent);
  EXPECT_LT(sg::memory_stats().live_bytes, live);
}

TEST(DLPack, TakesOverAnotherLibrarysTensor) {
  std::array<float, 3> values{1, 2, 3};
  std::int64_t size = 2;
  int deletions = 0;
  DLManagedTensor sent{
      {values.data(), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, nullptr, sizeof(float)},
      &deletions,
      [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); }};
  EXPECT_TRUE(identical(sg::from_dlpack(&sent), sg::tensor({2.0, 3.0})));
  sent.dl_tensor.dtype.code = kDLComplex;
  EXPECT_TRUE(fails_with([&] { sg::from_dlpack(&sent); }, {"no dtype has code 5, 32 bits"}));
  sent.dl_tensor.device.device_type = kDLVulkan;
  EXPECT_TRUE(fails_with([&] { sg::from_dlpack(&sent); }, {"device type 7"}));
  EXPECT_EQ(deletions, 1);
}

TEST(DLPack, BringsEveryDtypeBack) {
  for (const sg::DType dtype : {sg::boolean, sg::uint8, sg::int32, sg::int64, sg::float16,
                                sg::bfloat16, sg::float32, sg::float64}) {
    for (const Tensor& x : {sg::arange(3).to(dtype), sg::tensor(1).to(dtype)}) {
      const Tensor back = sg::from_dlpack(sg::to_dlpack(x));
      EXPECT_TRUE(identical(back, x));
      EXPECT_EQ(back.data_ptr(), x.data_ptr());
    }
  }
}

#else

TEST(DLPack, NeedsItsHeader) { GTEST_SKIP() << "libdlpack-dev is not installed"; }

#endif

}  // namespace
