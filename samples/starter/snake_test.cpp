#include "snake.h"

#include <shardgrad/testing.h>

namespace sg = shardgrad;

// One line checks values and gradients over dtypes, strides, empty shapes and devices.
TEST(Snake, MatchesAnotherFormula) {
  const auto formula = [](const sg::Tensor& x) { return x + (1 - cos(2 * x)) / 2; };
  sg::testing::check_op(snake, formula, {sg::randn({3, 5})});
}
