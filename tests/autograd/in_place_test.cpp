#include "support/checks.h"

namespace {

using sg::Tensor;
using support::close;
using support::fails_with;

Tensor leaf(const sg::detail::Literal& values) { return sg::tensor(values).requires_grad_(); }

TEST(VersionCheck, AWriteThroughAViewNamesTheOpAndBothVersions) {
  const Tensor x = leaf({1.0, 2.0});
  const Tensor y = x * x;
  {
    const sg::NoGrad no_grad;
    x[0].add_(1);
  }
  EXPECT_TRUE(fails_with([&] { y.sum().backward(); }, {"mul", "version 0", "version 1"}));
}

TEST(VersionCheck, NoticesEveryKindOfWrite) {
  const std::vector<std::function<void(const Tensor&)>> writes{
      [](const Tensor& x) { x.detach().zero_(); },
      [](const Tensor& x) { x.detach().copy_(sg::ones({2})); },
      [](const Tensor& x) { x.detach().clamp_(0, 1); },
      [](const Tensor& x) { x.local().div_(2); },
      [](const Tensor& x) { sg::nn::init::normal_(x); },
      [](const Tensor& x) { sg::nn::init::copy_(x, sg::ones({2})); },
      [](const Tensor& x) { sg::optim::SGD({x}).step(); },
      [](const Tensor& x) { sg::optim::Adam({x}).step(); }};
  for (const auto& write : writes) {
    const Tensor x = leaf({1.0, 2.0});
    x.set_grad(sg::ones({2}));
    const Tensor y = sg::sin(x).sum();
    write(x);
    EXPECT_TRUE(fails_with([&] { y.backward(); }, {"sin", "changed in place"}));
  }
}

TEST(VersionCheck, CoversASavedResultAndIgnoresWhatWasNotSaved) {
  const Tensor x = leaf(1.0);
  EXPECT_TRUE(fails_with([&] { sg::exp(x).add_(1).backward(); }, {"exp", "changed in place"}));
  const Tensor y = x * 3;
  x.detach().add_(1);
  y.backward();
  EXPECT_EQ(x.grad().item(), 3);
}

TEST(InPlace, WritesAreDifferentiable) {
  using Write = std::function<void(const Tensor& self, const Tensor& other)>;
  const std::vector<Write> writes{
      [](const Tensor& h, const Tensor& w) { h.add_(w, 3).add_(2, 3); },
      [](const Tensor& h, const Tensor& w) { h.sub_(w).mul_(w).div_(w + 5); },
      [](const Tensor& h, const Tensor& /*w*/) { h.mul_(h).add_(h.transpose(0, 1)); },
      [](const Tensor& h, const Tensor& w) { h.copy_(w); },
      [](const Tensor& h, const Tensor& /*w*/) { h.fill_(2); },
      [](const Tensor& h, const Tensor& /*w*/) { h.clamp_(-1, 3); },
      [](const Tensor& h, const Tensor& w) { h.masked_fill_(w > 1, 7); }};
  const sg::TensorOptions exact{.dtype = sg::float64, .requires_grad = true};
  for (std::size_t i = 0; i < writes.size(); ++i) {
    const auto function = [&](const std::vector<Tensor>& in) {
      const Tensor h = in[0] * 2;
      const Tensor before = h + 1;
      writes[i](h, in[1]);
      return h * before;
    };
    EXPECT_NO_THROW(sg::autograd::gradcheck(
        function, {sg::tensor({{0.3, -1.2}, {2.0, 0.7}}, exact), sg::tensor({0.5, 1.5}, exact)}))
        << "write " << i;
  }
}

TEST(InPlace, GivesAPlainTensorAHistoryThatAllItsHoldersSee) {
  const Tensor x = leaf({1.0, 2.0});
  const std::vector<Tensor> holders(2, sg::zeros({2}));
  for (int term = 0; term < 3; ++term) holders[0] += x * x;
  holders[1].sum().backward();
  EXPECT_TRUE(close(holders[1], sg::tensor({3.0, 12.0})));
  EXPECT_TRUE(close(x.grad(), sg::tensor({6.0, 12.0})));
}

TEST(InPlace, RefusesLeavesAndViewsThatNeedAGradient) {
  const Tensor x = leaf({1.0, 2.0});
  EXPECT_TRUE(fails_with([&] { x.add_(1); }, {"add_", "leaf"}));
  EXPECT_TRUE(fails_with([&] { (x * 2)[0].zero_(); }, {"fill_", "view"}));
  EXPECT_TRUE(fails_with([&] { sg::zeros({2, 2})[0].copy_(x); }, {"copy_", "view"}));
  EXPECT_TRUE(fails_with([] { sg::zeros({1}).expand({2}).add_(1); }, {"expanded"}));
  EXPECT_TRUE(close(x, sg::tensor({1.0, 2.0})));
  const sg::NoGrad no_grad;
  x.add_(1)[0].zero_();
  EXPECT_TRUE(close(x, sg::tensor({0.0, 3.0})));
  EXPECT_TRUE(x.is_leaf() && x.requires_grad());
}

TEST(InPlace, AViewFromBeforeADifferentiableWriteMustBeTakenAgain) {
  const Tensor x = leaf({1.0, 2.0});
  const Tensor h = x * 2;
  const Tensor stale = h.view({1, 2})[0];
  h.mul_(5);
  EXPECT_TRUE(fails_with([&] { stale.sum(); }, {"take the view again"}));
  h[0].backward();
  EXPECT_TRUE(close(x.grad(), sg::tensor({10.0, 0.0})));
}

TEST(InPlace, ReadsAnOverlappingSourceBeforeWriting) {
  const Tensor x = sg::arange(100.0);
  x.slice(0, 1).add_(x.slice(0, 0, -1));
  EXPECT_TRUE(close(x.slice(0, 1), sg::arange(1.0, 199.0, 2.0)));
}

}  // namespace
