#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "shardgrad/autograd/tensor.h"
#include "shardgrad/core/error.h"

// The checks behind `check_op`. Each `verify_` function throws an Error at the first fault.
namespace shardgrad::testing {

/// The inputs, the outputs or the gradients of an op.
using Tensors = std::vector<Tensor>;

/// Any function of up to eight tensors, or of a vector of them. It returns a tensor, or several in
/// a container or a tuple.
class Function {
 public:
  template <class Callable>
    requires(!std::is_same_v<Callable, Function>)
  Function(Callable callable)
      : call_([callable](const Tensors& inputs) {
          if constexpr (std::conjunction_v<std::negation<std::is_invocable<Callable, Tensor>>,
                                           std::is_invocable<Callable, Tensors>>) {
            return listed(callable(inputs));
          } else {
            return spread(callable, inputs);
          }
        }) {}

  /// Calls the function, and lists the tensors it returns. Throws for a wrong number of inputs.
  Tensors operator()(const Tensors& inputs) const { return call_(inputs); }

 private:
  static Tensors listed(auto result) {
    Tensors tensors;
    detail::for_each_tensor(result, [&](const Tensor& tensor) { tensors.push_back(tensor); });
    return tensors;
  }

  /// Moves the inputs into the arguments, one for each level of recursion.
  static Tensors spread(const auto& callable, const Tensors& inputs, const auto&... arguments) {
    constexpr std::size_t count = sizeof...(arguments);
    if constexpr (requires { callable(arguments...); }) {
      if (count == inputs.size()) return listed(callable(arguments...));
    }
    if constexpr (count < 8) {
      if (count < inputs.size()) return spread(callable, inputs, arguments..., inputs[count]);
    }
    throw Error("the function does not take " + std::to_string(inputs.size()) + " tensors");
  }

  std::function<Tensors(const Tensors&)> call_;
};

/// The devices to test on: the CPU, and a GPU if there is one. Without a GPU the second is "cpu:1",
/// which still shows whether results land on their inputs' device.
std::vector<Device> devices();

/// Which cases `check_op` tries, and how strictly it compares.
struct OpOptions {
  /// The floating-point inputs are converted to each of these in turn. The others stay as they are.
  std::vector<DType> dtypes{float64, float32, bfloat16, float16};
  /// The op runs on each of these. The reference always runs on the CPU.
  std::vector<Device> devices = testing::devices();
  /// Whether gradients are checked. Turn it off for an op without a backward.
  bool gradients = true;
  /// Whether backward is compared with finite differences. Turn it off for inputs that lie on a
  /// kink, such as 0 for ReLU, or for a backward that deliberately differs from the derivative.
  bool finite_differences = true;
  /// Multiplies every dtype's tolerance.
  double slack = 1;
};

/// Does the work of `check_op` without GoogleTest, and throws an Error at the first fault.
void verify_op(const Function& op, const Function& reference, const Tensors& inputs,
               const OpOptions& options = {});

// The steps of `verify_op`, for tests whose expected answers come from elsewhere, such as a file.
// The inputs that are differentiated are those that require a gradient.

/// What an op gives for one set of inputs, forward and backward.
struct Answer {
  /// The results of forward, in the order in which the op returns them.
  Tensors outputs;
  /// One for each input that is differentiated, when `output_gradient` is fed to every output.
  Tensors gradients;
};

/// A result may differ by t (1 + |expected|), where t goes by its dtype: from 1e-11 for float64 to
/// 3e-2 for bfloat16. Integers must be equal, and NaN must stand where it is expected.
struct Tolerance {
  /// The dtype that the op computed in. A result of a more precise dtype gets this one's tolerance.
  DType precision = float64;
  /// Multiplies t. With 0, results must be equal.
  double slack = 1;
};

/// The gradient that the checks feed to the op's output number `position`: fixed numbers of both
/// signs, in the shape of `output`.
Tensor output_gradient(const Tensor& output, std::size_t position);
/// Compares two lists of tensors in shape, dtype and values. An error's message starts with `what`.
void verify_same(const std::string& what, const Tensors& actual, const Tensors& expected,
                 Tolerance tolerance);
/// Checks the outputs, with and without autograd recording, their device, the gradients, and that
/// the inputs are unchanged.
void verify_values(const Function& op, const Tensors& inputs, const Answer& expected,
                   Tolerance tolerance);
/// Checks the answer when inputs and output gradients are column-major, strided or expanded.
void verify_strides(const Function& op, const Tensors& inputs, const Answer& expected,
                    Tolerance tolerance);
/// Checks backward against finite differences, for float64 inputs.
void verify_slopes(const Function& op, const Tensors& inputs, double slack = 1);

}  // namespace shardgrad::testing
