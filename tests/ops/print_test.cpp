#include <cmath>

#include "support/checks.h"

namespace {

TEST(Printing, AlignsRowsAndSeparatesMatrices) {
  EXPECT_EQ(to_string(sg::tensor({{1.5, -20.0}, {0.0, 4.0}})),
            "tensor([[  1.5000, -20.0000],\n"
            "        [  0.0000,   4.0000]])");
  EXPECT_EQ(to_string(sg::arange(4).view({2, 1, 2})),
            "tensor([[[0, 1]],\n\n"
            "        [[2, 3]]], dtype=int64)");
}

TEST(Printing, ShowsOnlyTheEdgesOfALargeTensor) {
  EXPECT_EQ(to_string(sg::arange(2000)),
            "tensor([   0,    1,    2, ..., 1997, 1998, 1999], dtype=int64)");
}

TEST(Printing, ShowsExtremeValues) {
  EXPECT_EQ(to_string(sg::tensor({1e-6, 1.0})), "tensor([1.0000e-06, 1.0000e+00])");
  EXPECT_EQ(to_string(sg::tensor({-NAN, -INFINITY})), "tensor([ nan, -inf])");
  EXPECT_EQ(to_string(sg::tensor((1LL << 60) + 1)), "tensor(1152921504606846977, dtype=int64)");
}

TEST(Printing, NamesWhatIsNotTheDefault) {
  const sg::Tensor x = sg::ones({}, {.device = sg::Device::parse("cpu:1"), .requires_grad = true});
  EXPECT_EQ(to_string(x), "tensor(1.0000, device=cpu:1, requires_grad=true)");
  EXPECT_EQ(to_string(x * 2), "tensor(2.0000, device=cpu:1, grad_fn=mul)");
  EXPECT_EQ(to_string(sg::tensor({true, false})), "tensor([ true, false], dtype=bool)");
  EXPECT_EQ(to_string(sg::zeros({2, 0})), "tensor([], shape=[2, 0])");
  EXPECT_EQ(to_string(sg::Tensor()), "tensor(undefined)");
}

}  // namespace
