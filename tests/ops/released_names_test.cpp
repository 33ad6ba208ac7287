// Programs written for an earlier release define functions that the library has since gained, and
// call them unqualified. That still compiles, and calls their own.

#include "support/checks.h"

namespace {

using sg::Tensor;

/// Defines a function that takes what the library's does, and tests that a call finds this one.
#define OWN(name, parameters, arguments)        \
  const char* name parameters { return "own"; } \
  TEST(ReleasedPrograms, CallTheirOwn_##name) { \
    const Tensor x = sg::ones({1});             \
    EXPECT_STREQ(name arguments, "own");        \
  }

// clang-format off
OWN(erf, (const Tensor&), (x))
OWN(expm1, (const Tensor&), (x))
OWN(floor, (const Tensor&), (x))
OWN(ceil, (const Tensor&), (x))
OWN(round, (const Tensor&), (x))
OWN(reciprocal, (const Tensor&), (x))
OWN(softplus, (const Tensor&), (x))
OWN(leaky_relu, (const Tensor&), (x))
OWN(elu, (const Tensor&), (x))
OWN(prod, (const Tensor&), (x))
OWN(sort, (const Tensor&), (x))
OWN(argsort, (const Tensor&), (x))
OWN(one_hot, (const Tensor&), (x))
OWN(nonzero, (const Tensor&), (x))
OWN(rand_like, (const Tensor&), (x))
OWN(randn_like, (const Tensor&), (x))
OWN(increment_version, (const Tensor&), (x))
OWN(swiglu, (const Tensor&, const Tensor&), (x, x))
OWN(rotary_embedding, (const Tensor&, const Tensor&, const Tensor&), (x, x, x))
OWN(floor_divide, (const Tensor&, const Tensor&), (x, x))
OWN(remainder, (const Tensor&, const Tensor&), (x, x))
OWN(allclose, (const Tensor&, const Tensor&), (x, x))
OWN(nll_loss, (const Tensor&, const Tensor&), (x, x))
OWN(cumsum, (const Tensor&, std::int64_t), (x, 0))
OWN(flip, (const Tensor&, const sg::Dims&), (x, {0}))
OWN(repeat, (const Tensor&, const sg::Shape&), (x, {2}))
OWN(pad, (const Tensor&, const std::vector<std::int64_t>&), (x, {1, 1}))
OWN(scatter, (const Tensor&, std::int64_t, const Tensor&, const sg::Operand&), (x, 0, x, x))
OWN(randperm, (std::int64_t, sg::TensorOptions), (1, sg::TensorOptions{.device = x.device()}))
OWN(from_blob, (float*, const sg::Shape&), (x.data_ptr<float>(), x.shape()))
// clang-format on

TEST(ReleasedPrograms, KeepConstantOptionsOfCrossEntropy) {
  constexpr sg::CrossEntropyOptions summed{-1, sg::Reduction::sum, 0.5};
  EXPECT_FLOAT_EQ(cross_entropy(sg::zeros({3, 2}), sg::tensor({0, 1, -1}), summed).item<float>(),
                  std::log(4.0F));
}

}  // namespace
