#pragma once

#include <gtest/gtest.h>
#include <shardgrad/shardgrad.h>
#include <shardgrad/testing/ops.h>

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// The op table's vocabulary. The rows are in rows/, and docs/adding-an-op.md explains them.
namespace op_tests {

using namespace shardgrad;
namespace testing = ::testing;
namespace kit = shardgrad::testing;

/// A recipe for one argument. Unless its dtype is fixed, it is tried in every one.
struct Input {
  Shape shape;
  /// Repeated to fill the shape. If there are none, distinct values that avoid 0 are made up.
  std::vector<double> values;
  std::optional<DType> dtype;
  bool positive = false;
  double scale = 1;

  Input as(DType fixed) const { return {shape, values, fixed, positive, scale}; }
};

/// Between -3 and 3, and exact in every floating type.
inline Input reals(const Shape& shape) { return {shape}; }
inline Input positives(const Shape& shape) { return {.shape = shape, .positive = true}; }
/// Between 0 and 1.
inline Input fractions(const Shape& shape) {
  return {.shape = shape, .positive = true, .scale = 0.25};
}
inline Input mask(const Shape& shape) { return reals(shape).as(boolean); }
inline Input indices(const Shape& shape, const std::vector<double>& values) {
  return {shape, values, int64};
}
/// Ties, kinks and non-finite values, where finite differences mean nothing.
inline Input edges(const std::vector<double>& values) { return {{std::ssize(values)}, values}; }

inline const Input matrix = reals({2, 3});
inline const Input cuboid = reals({2, 3, 2});
inline const Input non_finite = edges({0, INFINITY, -INFINITY, NAN});

inline TensorOptions like(const Tensor& x) { return {.dtype = x.dtype(), .device = x.device()}; }

/// Whatever an op returns, as a list.
struct Outputs {
  Outputs(const Tensor& one) : tensors{one} {}
  Outputs(std::vector<Tensor> several) : tensors(std::move(several)) {}
  Outputs(const ValuesAndIndices& both) : tensors{both.values, both.indices} {}

  std::vector<Tensor> tensors;
};

/// An expression of the inputs `a`, `b`, `c` and `d`, and what is expected of it.
struct Expression {
  Outputs (*function)(const Tensor&, const Tensor&, const Tensor&, const Tensor&) = nullptr;
  std::string text;
  std::string pytorch;
  std::string error;

  std::vector<Tensor> operator()(std::vector<Tensor> inputs) const {
    inputs.resize(4);
    return function(inputs[0], inputs[1], inputs[2], inputs[3]).tensors;
  }
};

#define OP_FUNCTION(...)                                                 \
  [](const Tensor& a [[maybe_unused]], const Tensor& b [[maybe_unused]], \
     const Tensor& c [[maybe_unused]],                                   \
     const Tensor& d [[maybe_unused]]) { return Outputs(__VA_ARGS__); }

/// Equals this PyTorch expression.
#define AS(pytorch, ...) Expression{OP_FUNCTION(__VA_ARGS__), #__VA_ARGS__, pytorch, ""}
/// Reads the same in PyTorch, with braces as lists.
#define SAME(...) Expression{OP_FUNCTION(__VA_ARGS__), #__VA_ARGS__, #__VA_ARGS__, ""}
/// Throws, for float32 inputs, an error that holds this text.
#define FAILS(error, ...) \
  Expression { OP_FUNCTION(__VA_ARGS__), #__VA_ARGS__, "", error }

struct Case {
  std::vector<Input> inputs;
  Expression expression;
};

struct Row {
  std::string name;
  std::vector<Case> cases;
  /// The variants, by name, that only one of the two libraries accepts.
  std::vector<std::string> unlike_pytorch;
  /// The name of the row's file, which the table fills in.
  std::string family;
};

/// Each file rows/NAME.cpp defines one of these, which adds its rows to the table. PyTorch's
/// answers to them are in tests/fixtures/ops/NAME.safetensors.
struct Family {
  Family(const char* name, std::vector<Row> (*rows)());
};

const std::vector<Row>& op_table();

/// One way to make a case's inputs. PyTorch's answer to each is in the fixture.
struct Variant {
  std::string name;
  DType dtype = float32;
  /// Dimensions of this size get size 0.
  std::optional<std::int64_t> emptied;
  bool scalar = false;

  bool reshapes() const { return emptied || scalar; }
  /// The other floating types are held to the gradients of float64.
  bool has_gradients() const { return dtype == float64 || reshapes(); }
};

/// The first is float64.
const std::vector<Variant>& variants();
std::vector<Tensor> make_inputs(const Case& test, const Variant& variant, Device device = cpu);
/// Whether this input gets a gradient.
bool is_differentiated(const Input& input, const Variant& variant);
/// The gradient that is fed to an output. make_ops.py has the same formula.
using kit::output_gradient;

/// The table with all its inputs, for tests/fixtures/make_ops.py.
std::string table_as_json();

}  // namespace op_tests
