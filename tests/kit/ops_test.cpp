// The test kit passes right ops, and fails each kind of wrong one with a message that says how.

#include <gtest/gtest-spi.h>
#include <shardgrad/testing.h>

#include <cmath>

#include "support/checks.h"

namespace {

using sg::Tensor;
using sg::autograd::Backward;
using sg::testing::assert_close;
using sg::testing::check_op;

TEST(AssertClose, NamesTheWorstElementAndNotTheFirst) {
  const Tensor expected = sg::tensor({{1.0, 2.0, 3000.0}, {4.0, 5.0, 6.0}});
  const Tensor actual = sg::tensor({{1.125, 2.0, 3002.0}, {4.0, 6.0, 6.0}});
  EXPECT_NONFATAL_FAILURE(assert_close(actual, expected),
                          "3 of 6 elements differ; the worst, at [1, 1], is 6, expected 5");
  assert_close(actual, expected, {.rtol = 0.2});
  assert_close(actual, expected, {.rtol = 0, .atol = 2});
}

TEST(AssertClose, ReportsTheCallersLine) {
  testing::TestPartResultArray failures;
  const int line = __LINE__ + 3;
  {
    const testing::ScopedFakeTestPartResultReporter capture(&failures);
    assert_close(sg::ones({1}), sg::zeros({1}));
  }
  ASSERT_EQ(failures.size(), 1);
  EXPECT_STREQ(failures.GetTestPartResult(0).file_name(), __FILE__);
  EXPECT_EQ(failures.GetTestPartResult(0).line_number(), line);
}

TEST(AssertClose, ComparesShapesAndDtypes) {
  const Tensor x = sg::tensor({1.01, 2.0});
  EXPECT_NONFATAL_FAILURE(assert_close(x.unsqueeze(0), x), "shape [1, 2], expected [2]");
  EXPECT_NONFATAL_FAILURE(assert_close(x.to(sg::bfloat16), x), "dtype bfloat16, expected float32");
  EXPECT_NONFATAL_FAILURE(assert_close(Tensor(), x), "undefined");
  assert_close(x.to(sg::bfloat16), x, {.check_dtype = false});
}

TEST(AssertClose, IsStrictAboutNanInfinityAndLargeIntegers) {
  const Tensor nan = sg::tensor({1.0F, NAN});
  EXPECT_NONFATAL_FAILURE(assert_close(nan, nan), "at [1], is nan");
  EXPECT_FALSE(support::close(nan, nan));
  EXPECT_FALSE(support::identical(nan, nan));
  assert_close(nan, nan, {.equal_nan = true});
  assert_close(sg::tensor(INFINITY), sg::tensor(INFINITY));
  EXPECT_NONFATAL_FAILURE(assert_close(sg::tensor(1e30), sg::tensor(INFINITY)), "expected inf");
  const Tensor large = sg::tensor(std::int64_t{1} << 60);
  EXPECT_NONFATAL_FAILURE(assert_close(large + 1, large), "is 1152921504606846977");
}

Tensor cube_formula(const Tensor& x) { return x * x * x; }

/// A reference without a backward, which works in float64 alone.
Tensor cube_loop(const Tensor& x) {
  std::vector<double> values = x.to_vector<double>();
  for (double& value : values) value = std::pow(value, 3);
  return sg::from_data(values, x.shape());
}

using Forward = std::function<Tensor(const Tensor& x)>;
using Slope = std::function<Tensor(const Tensor& grad, const Tensor& x)>;

Tensor cube_backward(const Tensor& grad, const Tensor& x) { return grad * 3 * x * x; }

auto cube_with(const Forward& forward, const Slope& backward = cube_backward) {
  return [=](const Tensor& x) {
    sg::autograd::Op op("cube", {x});
    op.save({x});
    return op.finish(forward(x), [=](Backward& back) {
      back.add_grad(0, backward(back.grad(), back.saved(0)));
    });
  };
}

/// What a loop over `data_ptr` sees if it forgets about strides.
Tensor in_memory_order(const Tensor& x) {
  return x.dim() == 2 && x.strides()[0] < x.strides()[1] && x.strides()[0] > 0
             ? x.transpose(0, 1).reshape(x.shape())
             : x;
}

const Tensor& example() {
  static const Tensor x = sg::tensor({{0.3, -1.2, 0.7}, {1.5, -0.4, 0.9}});
  return x;
}

void expect_fault(const sg::testing::Function& op, std::initializer_list<std::string_view> parts,
                  const sg::testing::Function& reference = cube_formula,
                  const sg::testing::OpOptions& options = {}) {
  EXPECT_TRUE(support::fails_with(
      [&] { sg::testing::verify_op(op, reference, {example()}, options); }, parts));
}

TEST(CheckOp, PassesRightOps) {
  check_op(cube_with(cube_formula), cube_formula, {example()});
  check_op(cube_with(cube_formula), cube_loop, {example()});
  check_op(cube_formula, cube_formula, {example() * 3}, {.dtypes = {sg::int64, sg::int32}});
  check_op([](const auto& x, const auto& rows) { return sg::embedding(rows, x); },
           [](const Tensor& x, const Tensor& rows) { return index_select(x, 0, rows); },
           {example(), sg::tensor({1, 0, 1, 1})});
  check_op([](const Tensor& x) { return max(x, 1); },
           [](const sg::testing::Tensors& x) { return std::pair(amax(x[0], 1), argmax(x[0], 1)); },
           {example()});
}

TEST(CheckOp, FailsTheTestWithTheCaseAndTheElement) {
  const auto square = [](const Tensor& x) { return x * x; };
  EXPECT_NONFATAL_FAILURE(check_op(square, cube_formula, {example()}),
                          "check_op: float64 [2, 3]: on cpu: output 0: 6 of 6 elements differ");
}

TEST(CheckOp, FindsAWrongBackward) {
  const auto halved = [](const Tensor& grad, const Tensor& x) {
    return cube_backward(grad, x) / 2;
  };
  const auto deaf = [](const Tensor&, const Tensor& x) { return 3 * x * x; };
  const auto unrecorded = [](const Tensor& x) { return cube_formula(x.detach()); };
  expect_fault(cube_with(cube_formula, halved), {"gradient 0"});
  expect_fault(cube_with(cube_formula, deaf), {"gradient 0"});
  expect_fault(unrecorded, {"gradient 0"});
  expect_fault(cube_with(cube_formula, halved), {"differences give"}, cube_loop);
  expect_fault(unrecorded, {"differences give"}, cube_loop);
  check_op(unrecorded, cube_loop, {example()}, {.gradients = false});
}

TEST(CheckOp, FindsOneWrongSlopeAmongThousands) {
  const Tensor x = sin(sg::arange(5000));
  const auto all_but_the_last = [](const Tensor& grad, const Tensor& at) {
    const Tensor slopes = cube_backward(grad, at);
    slopes.slice(0, 4999).zero_();
    return slopes;
  };
  check_op(cube_with(cube_formula), cube_loop, {x}, {.dtypes = {sg::float64}});
  EXPECT_NONFATAL_FAILURE(check_op(cube_with(cube_formula, all_but_the_last), cube_loop, {x}),
                          "differences give");
}

TEST(CheckOp, FindsIgnoredStrides) {
  expect_fault(cube_with([](const Tensor& x) { return cube_formula(in_memory_order(x)); }),
               {"column-major: output 0"});
  const auto misread = [](const Tensor& grad, const Tensor& x) {
    return cube_backward(in_memory_order(grad), x);
  };
  expect_fault(cube_with(cube_formula, misread), {"column-major: gradient 0"});
  expect_fault(cube_with([](const Tensor& x) { return cube_formula(x) + (x.strides()[0] == 0); }),
               {"expanded: output 0"});
}

TEST(CheckOp, FindsWrongDtypesAndDevices) {
  expect_fault(cube_with([](const Tensor& x) { return cube_formula(x.to(sg::float64)); }),
               {"float32 [2, 3]", "dtype float64, expected float32"});
  const auto through_float = [](const Tensor& x) {
    return cube_formula(x.to(sg::float32)).to(x.dtype());
  };
  expect_fault(cube_with(through_float), {"float64 [2, 3]", "elements differ"});
  check_op(cube_with(through_float), cube_formula, {example()}, {.dtypes = {sg::float32}});
  expect_fault(cube_with([](const Tensor& x) { return cube_formula(x).to(sg::cpu); }),
               {"another device"});
}

TEST(CheckOp, FindsTroubleWithEmptyShapesAndChangedInputs) {
  expect_fault(cube_with([](const Tensor& x) { return cube_formula(x) + 0 * x[0]; }),
               {"[0, 3]", "out of range"});
  const auto scribble = [](const Tensor& x) {
    const Tensor cube = cube_formula(x);
    x.zero_();
    return cube;
  };
  expect_fault(cube_with(scribble), {"after forward, input 0"});
}

TEST(CheckOp, RefusesToCheckNothing) {
  expect_fault(cube_formula, {"at least one dtype"}, cube_formula, {.dtypes = {}});
  expect_fault(cube_formula, {"no backward"}, cube_loop, {.dtypes = {sg::float32}});
  expect_fault(cube_formula, {"returns no tensor"}, [](const Tensor& x) { return x.numel(); });
  expect_fault([](const Tensor& x, const Tensor& y) { return x * y; }, {"does not take 1 tensors"});
}

}  // namespace
