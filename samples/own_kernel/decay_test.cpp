#include "decay.h"

#include <shardgrad/testing.h>

namespace {

namespace sg = shardgrad;

constexpr double rate = 0.5;

sg::Tensor by_kernel(const sg::Tensor& x) { return decayed_sum(x, rate); }

/// y[t] is the sum of rate^(t - s) x[s] for s up to t.
sg::Tensor by_formula(const sg::Tensor& x) {
  const sg::Tensor t = sg::arange(x.size(-1), {.dtype = x.dtype()});
  return matmul(x, triu(pow(rate, t - t.unsqueeze(1))));
}

TEST(DecayedSum, HalvesAnImpulse) {
  sg::testing::assert_close(by_kernel(sg::tensor({8.0, 0.0, 0.0})), sg::tensor({8.0, 4.0, 2.0}));
}

TEST(DecayedSum, MatchesItsFormula) {
  sg::testing::check_op(by_kernel, by_formula, {sg::randn({2, 3, 5})});
}

TEST(DecayedSum, CoversMoreRowsThanABlockHasThreads) {
  sg::testing::check_op(by_kernel, by_formula, {sg::randn({300, 4})});
}

}  // namespace
