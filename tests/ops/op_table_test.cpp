// Runs every row of the op table, as the test `Op.NAME`.

#include "ops/op_table.h"

#include <algorithm>
#include <iostream>
#include <set>

#include "ops/devices.h"
#include "ops/pytorch_answers.h"
#include "support/checks.h"

namespace op_tests {
namespace {

double tolerance_of(DType dtype) {
  if (dtype == float64) return 1e-11;
  if (dtype == float32) return 1e-5;
  if (dtype == float16) return 4e-3;
  return dtype == bfloat16 ? 3e-2 : 0;
}

/// The same values, stored with the dimensions reversed and `step` apart.
Tensor scattered(const Tensor& x, std::int64_t step) {
  Shape sizes;
  Shape reversed;
  for (std::int64_t dim = x.dim() - 1; dim >= 0; --dim) {
    sizes.push_back(x.size(dim) * step);
    reversed.push_back(dim);
  }
  Tensor view = full(sizes, 77, like(x)).permute(reversed);
  for (std::int64_t dim = 0; dim < x.dim(); ++dim)
    view = view.slice(dim, step - 1, view.size(dim), step);
  return view.copy_(x);
}

std::vector<Tensor> each(std::vector<Tensor> tensors, const auto& change) {
  for (Tensor& tensor : tensors) tensor = change(tensor);
  return tensors;
}

Result forward_and_backward(const Case& test, const Variant& variant, std::vector<Tensor> inputs) {
  std::vector<Tensor> leaves;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!is_differentiated(test.inputs[i], variant)) continue;
    inputs[i] = leaves.emplace_back(inputs[i].detach().requires_grad_());
  }
  Result result{test.expression(inputs)};
  for (std::size_t i = 0; i < result.outputs.size(); ++i) {
    const Tensor& output = result.outputs[i];
    if (output.requires_grad()) output.backward(output_gradient(output, i), {.retain_graph = true});
  }
  result.gradients = each(leaves, [](const Tensor& leaf) {
    return leaf.grad().defined() ? leaf.grad() : zeros_like(leaf);
  });
  return result;
}

/// A GPU reports a bad index only when it is waited for.
std::vector<Tensor> run_and_wait(const Case& test, const std::vector<Tensor>& inputs,
                                 Device device) {
  std::vector<Tensor> outputs = test.expression(inputs);
  if (device.type == DeviceType::cuda) cuda::synchronize(device);
  return outputs;
}

void expect_same(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected,
                 DType precision, const char* what) {
  ASSERT_EQ(actual.size(), expected.size()) << what;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const DType dtype = expected[i].dtype();
    // Outside float64, the fixture holds no more than float32 does.
    const DType limit = precision == float64 || !is_floating_point(dtype) ? dtype : float32;
    EXPECT_EQ(actual[i].dtype(), dtype) << what << ' ' << i;
    EXPECT_TRUE(support::close(actual[i], expected[i],
                               std::max(tolerance_of(dtype), tolerance_of(limit)),
                               support::Nan::matches_nan))
        << what << ' ' << i;
  }
}

void expect_same(const Result& actual, const Result& expected, DType precision) {
  expect_same(actual.outputs, expected.outputs, precision, "output");
  expect_same(actual.gradients, expected.gradients, precision, "gradient");
}

class OpTest : public testing::Test {
 public:
  explicit OpTest(const Row& row) : row_(row) {}

  void TestBody() override {
    PyTorchAnswers answers(row_);
    for (const Case& test : row_.cases) {
      SCOPED_TRACE(test.expression.text);
      test.expression.error.empty() ? check_case(test, answers) : check_error(test);
    }
    EXPECT_TRUE(answers.exhausted()) << "run tests/fixtures/make_ops.py";
    EXPECT_THAT(unlike_pytorch_, testing::UnorderedElementsAreArray(row_.unlike_pytorch))
        << "these are the variants that only one of the two libraries accepts";
  }

 private:
  static void check_error(const Case& test) {
    for (const Device device : devices()) {
      const std::vector<Tensor> inputs = make_inputs(test, {}, device);
      EXPECT_TRUE(support::fails_with([&] { run_and_wait(test, inputs, device); },
                                      {test.expression.error}));
    }
  }

  void check_case(const Case& test, PyTorchAnswers& answers) {
    std::vector<Tensor> wide_gradients;
    for (const Variant& variant : variants()) {
      std::optional<Result> expected = answers.next(variant);
      if (variant.dtype == float64 && expected) wide_gradients = expected->gradients;
      if (expected && !variant.has_gradients() && is_floating_point(variant.dtype)) {
        expected->gradients =
            each(wide_gradients, [&](const Tensor& wide) { return wide.to(variant.dtype); });
      }
      for (const Device device : devices()) {
        SCOPED_TRACE(variant.name + " on " + to_string(device));
        check_variant(test, variant, device, expected);
      }
    }
  }

  void check_variant(const Case& test, const Variant& variant, Device device,
                     const std::optional<Result>& expected) {
    const std::vector<Tensor> inputs = make_inputs(test, variant, device);
    std::vector<Tensor> outputs;
    try {
      outputs = run_and_wait(test, inputs, device);
    } catch (const Error& error) {
      const std::string first_word = row_.name.substr(0, row_.name.find('_'));
      EXPECT_THAT(error.what(), testing::ContainsRegex("^" + first_word + "[a-z_]*: "));
      if (expected) unlike_pytorch_.insert(variant.name);
      return;
    }
    if (!inputs.empty()) {
      for (const Tensor& output : outputs) EXPECT_EQ(output.device(), device);
    }
    if (!expected) {
      unlike_pytorch_.insert(variant.name);
      check_against_float64(test, inputs, outputs);
      return;
    }
    expect_same(outputs, expected->outputs, variant.dtype, "output without gradients");
    expect_same(forward_and_backward(test, variant, inputs), *expected, variant.dtype);
    expect_same(inputs, make_inputs(test, variant), variant.dtype, "input afterwards");
    if (variant.reshapes()) return;
    check_layouts(test, variant, inputs, *expected);
    if (variant.dtype != float64) return;
    check_finite_differences(test, inputs, outputs);
    if (device != cpu) check_mixed_devices(test, inputs);
  }

  /// Where PyTorch has no answer, the same values in float64 must give the same result.
  static void check_against_float64(const Case& test, std::vector<Tensor> inputs,
                                    const std::vector<Tensor>& outputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!test.inputs[i].dtype) inputs[i] = inputs[i].to(float64);
    }
    std::vector<Tensor> wide = test.expression(inputs);
    for (std::size_t i = 0; i < wide.size(); ++i) wide[i] = wide[i].to(outputs.at(i).dtype());
    expect_same(outputs, wide, float32, "output, against float64,");
  }

  static void check_layouts(const Case& test, const Variant& variant,
                            const std::vector<Tensor>& inputs, const Result& expected) {
    for (const std::int64_t step : {1, 2}) {
      SCOPED_TRACE("column-major, in steps of " + std::to_string(step));
      const auto strided = each(inputs, [&](const Tensor& x) { return scattered(x, step); });
      expect_same(forward_and_backward(test, variant, strided), expected, variant.dtype);
    }
    SCOPED_TRACE("expanded");
    const auto expanded = each(inputs, [](const Tensor& x) {
      return x.dim() < 2 ? x : x.slice(0, 0, 1).expand(x.shape());
    });
    const auto copies = each(expanded, [](const Tensor& x) { return x.clone(); });
    expect_same(forward_and_backward(test, variant, expanded),
                forward_and_backward(test, variant, copies), variant.dtype);
  }

  void check_finite_differences(const Case& test, const std::vector<Tensor>& inputs,
                                const std::vector<Tensor>& outputs) const {
    if (row_.name == "detach") return;  // hiding the slope is its job
    std::vector<Tensor> leaves = inputs;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (test.inputs[i].dtype) continue;
      if (!test.inputs[i].values.empty()) return;
      leaves[i] = inputs[i].detach().requires_grad_();
    }
    if (std::ranges::none_of(leaves, &Tensor::requires_grad)) return;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].dtype() != float64) continue;
      const auto output = [&](const std::vector<Tensor>& at) { return test.expression(at)[i]; };
      EXPECT_NO_THROW(autograd::gradcheck(output, leaves, {.atol = 1e-7, .rtol = 1e-6}));
    }
  }

  void check_mixed_devices(const Case& test, const std::vector<Tensor>& inputs) const {
    if (inputs.size() < 2 || row_.name == "copy_") return;  // which may cross devices
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      std::vector<Tensor> mixed = inputs;
      mixed[i] = mixed[i].to(cpu);
      EXPECT_TRUE(support::fails_with([&] { test.expression(mixed); }, {"different devices"}));
    }
  }

  const Row& row_;
  std::set<std::string> unlike_pytorch_;
};

}  // namespace
}  // namespace op_tests

int main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == "--print-table") {
    std::cout << op_tests::table_as_json() << '\n';
    return 0;
  }
  testing::InitGoogleTest(&argc, argv);
  for (const op_tests::Row& row : op_tests::op_table()) {
    testing::RegisterTest("Op", row.name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                          [&row] { return new op_tests::OpTest(row); });
  }
  return RUN_ALL_TESTS();
}
