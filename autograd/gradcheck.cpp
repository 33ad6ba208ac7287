#include "shardgrad/autograd/gradcheck.h"

#include <cmath>

#include "shardgrad/autograd/engine.h"
#include "shardgrad/autograd/modes.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/random.h"

namespace shardgrad::autograd {
namespace {

using detail::check;
using Jacobian = std::vector<std::vector<double>>;  // [output element][input element]

Jacobian by_backward(const Tensor& output, const Tensor& input) {
  Jacobian rows(output.numel(), std::vector<double>(input.numel()));
  if (!output.requires_grad()) return rows;
  // With a seed of 1, a backward that ignored the incoming gradient, or its sign, would pass.
  constexpr double seed = -2;
  for (std::int64_t row = 0; row < output.numel(); ++row) {
    const Tensor one_hot =
        zeros({output.numel()}, {.dtype = output.dtype(), .device = output.device()});
    one_hot[row].fill_(seed);
    const Tensor found = grad({output}, {input},
                              {.grad_outputs = {one_hot.view(output.shape())},
                               .retain_graph = true,
                               .allow_unused = true})[0];
    if (found.defined()) rows[row] = (found / seed).to_vector<double>();
  }
  return rows;
}

}  // namespace

void gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
               const std::vector<Tensor>& inputs, GradcheckOptions options) {
  check(std::ranges::any_of(inputs, &Tensor::requires_grad),
        "gradcheck: no input needs a gradient");
  const EnableGrad recording;
  const auto evaluate = [&](const std::vector<Tensor>& at) {
    const detail::Scoped same_numbers(detail::Generator::current(), detail::Generator::current());
    return function(at);
  };
  // Each input gets a history of its own, so that one tensor may be passed twice.
  std::vector<Tensor> leaves = inputs;
  for (Tensor& leaf : leaves) {
    if (leaf.requires_grad()) leaf = leaf.detach().requires_grad_();
  }
  const Tensor output = evaluate(leaves);

  for (std::size_t index = 0; index < leaves.size(); ++index) {
    const Tensor& input = leaves[index];
    if (!input.requires_grad()) continue;
    check(input.dtype() == float64, "gradcheck: input {} is {}; differences need float64", index,
          input.dtype());
    const Jacobian claimed = by_backward(output, input);
    const auto nudged = [&](std::int64_t element, double step) {
      std::vector<Tensor> moved = leaves;
      moved[index] = input.detach().clone();
      moved[index].view({-1})[element].add_(step);
      return evaluate(moved).to_vector<double>();
    };
    for (std::int64_t element = 0; element < input.numel(); ++element) {
      const std::vector<double> above = nudged(element, options.eps);
      const std::vector<double> below = nudged(element, -options.eps);
      for (std::size_t row = 0; row < claimed.size(); ++row) {
        const double slope =
            above[row] == below[row] ? 0 : (above[row] - below[row]) / (2 * options.eps);
        check(std::abs(claimed[row][element] - slope) <=
                  options.atol + options.rtol * std::abs(slope),
              "gradcheck: output element {} by element {} of input {}: backward gives {}, "
              "differences give {}",
              row, element, index, claimed[row][element], slope);
      }
    }
  }
}

}  // namespace shardgrad::autograd
