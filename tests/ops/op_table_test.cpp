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

/// A GPU reports a bad index only when it is waited for.
std::vector<Tensor> run_and_wait(const Case& test, const std::vector<Tensor>& inputs,
                                 Device device) {
  std::vector<Tensor> outputs = test.expression(inputs);
  if (device.type == DeviceType::cuda) cuda::synchronize(device);
  return outputs;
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
      std::optional<kit::Answer> expected = answers.next(variant);
      if (variant.dtype == float64 && expected) wide_gradients = expected->gradients;
      if (expected && !variant.has_gradients() && is_floating_point(variant.dtype)) {
        expected->gradients = wide_gradients;
        for (Tensor& gradient : expected->gradients) gradient = gradient.to(variant.dtype);
      }
      for (const Device device : devices()) {
        SCOPED_TRACE(variant.name + " on " + to_string(device));
        EXPECT_NO_THROW(check_variant(test, variant, device, expected));
      }
    }
  }

  void check_variant(const Case& test, const Variant& variant, Device device,
                     const std::optional<kit::Answer>& expected) {
    const std::vector<Tensor> inputs = make_inputs(test, variant, device);
    std::vector<Tensor> outputs;
    try {
      outputs = run_and_wait(test, inputs, device);
    } catch (const Error& error) {
      const std::string first_word = row_.name.substr(0, row_.name.find('_'));
      EXPECT_THAT(error.what(), testing::ContainsRegex("^" + first_word + "[a-z0-9_]*: "));
      if (expected) unlike_pytorch_.insert(variant.name);
      return;
    }
    kit::verify_same("afterwards, input", inputs, make_inputs(test, variant), {.slack = 0});
    if (!expected) {
      unlike_pytorch_.insert(variant.name);
      check_against_float64(test, inputs, outputs);
      return;
    }
    for (std::size_t i = 0; i < inputs.size(); ++i)
      inputs[i].requires_grad_(is_differentiated(test.inputs[i], variant));
    // Outside float64, the fixture holds no more than float32 does.
    const kit::Tolerance tolerance{variant.dtype == float64 ? float64 : float32};
    kit::verify_values(test.expression, inputs, *expected, tolerance);
    if (variant.reshapes()) return;
    kit::verify_strides(test.expression, inputs, *expected, tolerance);
    if (variant.dtype != float64) return;
    if (is_smooth(test)) kit::verify_slopes(test.expression, inputs);
    if (device != cpu) check_mixed_devices(test, make_inputs(test, variant, device));
  }

  /// Where PyTorch has no answer, the same values in float64 must give the same result.
  static void check_against_float64(const Case& test, std::vector<Tensor> inputs,
                                    const std::vector<Tensor>& outputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!test.inputs[i].dtype) inputs[i] = inputs[i].to(float64);
    }
    std::vector<Tensor> wide = test.expression(inputs);
    for (std::size_t i = 0; i < wide.size(); ++i) {
      wide[i] = wide[i].to(outputs.at(i).dtype());
      if (!inputs.empty()) {
        EXPECT_EQ(outputs[i].device(), inputs[0].device());
      }
    }
    kit::verify_same("output, against float64,", outputs, wide, {float32});
  }

  /// Values that a case lists are ties and kinks, and hiding the slope is the job of `detach`.
  bool is_smooth(const Case& test) const {
    const auto is_listed = [](const Input& input) { return !input.dtype && !input.values.empty(); };
    return row_.name != "detach" && std::ranges::none_of(test.inputs, is_listed);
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
