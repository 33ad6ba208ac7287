#include "shardgrad/testing/ops.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "shardgrad/autograd/gradcheck.h"
#include "shardgrad/autograd/modes.h"
#include "shardgrad/autograd/op.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/core/cuda.h"
#include "shardgrad/testing/close.h"
#include "shardgrad/testing/context.h"

namespace shardgrad::testing {
namespace {

using Change = std::function<Tensor(const Tensor&)>;

double tolerance_of(DType dtype) {
  if (dtype == float64) return 1e-11;
  if (dtype == float32) return 1e-5;
  if (dtype == float16) return 4e-3;
  return dtype == bfloat16 ? 3e-2 : 0;
}

TensorOptions like(const Tensor& x) { return {.dtype = x.dtype(), .device = x.device()}; }

Tensors each(Tensors tensors, const Change& change) {
  for (Tensor& tensor : tensors) tensor = change(tensor);
  return tensors;
}

/// New leaves with changed values, which require a gradient where the old ones did.
Tensors changed(const Tensors& leaves, const Change& change) {
  return each(leaves, [&](const Tensor& leaf) {
    return change(leaf.detach()).detach().requires_grad_(leaf.requires_grad());
  });
}

Tensors moved_to(Device device, const Tensors& leaves) {
  return changed(leaves, [&](const Tensor& leaf) { return leaf.to(device); });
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

Tensor first_row_expanded(const Tensor& x) {
  return x.dim() < 2 ? x : x.slice(0, 0, 1).expand(x.shape());
}

/// Runs backward with a gradient that `arrange` has laid out. Passed to `backward` directly, the
/// gradient would reach the op as a contiguous copy, so an extra op in between supplies it.
void backward_arranged(const Tensor& output, const Tensor& gradient, const Change& arrange) {
  const Tensor relayed = [&] {
    autograd::Op op("arrange", {output});
    return op.finish(output.clone(),
                     [&](autograd::Backward& back) { back.add_grad(0, arrange(gradient)); });
  }();
  relayed.backward(gradient, {.retain_graph = true});
}

/// Forward and backward, with inputs and output gradients laid out in memory by `arrange`.
Answer answer_of(const Function& op, const Tensors& inputs,
                 const Change& arrange = &Tensor::clone) {
  const EnableGrad recording;
  const Tensors leaves = changed(inputs, arrange);
  Answer answer{op(leaves)};
  for (std::size_t i = 0; i < answer.outputs.size(); ++i) {
    const Tensor& output = answer.outputs[i];
    if (output.requires_grad()) backward_arranged(output, output_gradient(output, i), arrange);
  }
  for (const Tensor& leaf : leaves) {
    if (leaf.requires_grad())
      answer.gradients.push_back(leaf.grad().defined() ? leaf.grad() : zeros_like(leaf));
  }
  return answer;
}

void verify_answer(const Answer& actual, const Answer& expected, Tolerance tolerance) {
  verify_same("output", actual.outputs, expected.outputs, tolerance);
  verify_same("gradient", actual.gradients, expected.gradients, tolerance);
}

/// Numbers between -1 and 1 without a pattern. They leave the test's random numbers as they are.
Tensor direction_for(const Tensor& x, std::size_t number) {
  const Tensor count = arange(x.numel(), {.dtype = float64, .device = x.device()}) + (number + 1);
  return sin(count * count).view(x.shape());
}

/// Checking every pair of elements takes a time that is quadratic. Instead, each input moves along
/// one direction, and the output is summed along another.
void gradcheck_along_directions(const std::function<Tensor(const Tensors&)>& function,
                                const Tensors& inputs, autograd::GradcheckOptions options) {
  const auto projected = [&](const Tensors& steps) {
    Tensors moved = inputs;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].requires_grad())
        moved[i] = inputs[i].detach() + steps[i] * direction_for(inputs[i], i);
    }
    const Tensor output = function(moved);
    return (output * direction_for(output, inputs.size())).sum() / std::sqrt(output.numel());
  };
  const auto no_step = [](const Tensor& input) { return zeros({}, like(input)); };
  autograd::gradcheck(projected, changed(inputs, no_step), options);
}

/// What `op` must give for `inputs`, whose floating-point members have been rounded to `dtype`.
Answer expected_answer(const Function& op, const Function& reference, const Tensors& inputs,
                       DType dtype, const OpOptions& options) {
  if (!is_floating_point(dtype)) return answer_of(reference, inputs);
  const Tensors wide = changed(inputs, [&](const Tensor& input) {
    return input.dtype() == dtype ? input.to(float64) : input;
  });
  Answer answer = answer_of(reference, wide);
  // A reference that is a plain loop has no backward. Finite differences vouch for the op's own.
  if (!answer.gradients.empty() && std::ranges::none_of(answer.outputs, &Tensor::requires_grad)) {
    if (!options.finite_differences || std::ranges::count(options.dtypes, float64) == 0) {
      throw Error(
          "the reference has no backward, so gradients can only be checked by finite "
          "differences in float64; allow those, or set gradients = false");
    }
    answer.gradients = answer_of(op, moved_to(options.devices[0], wide)).gradients;
  }
  answer.gradients = each(answer.gradients, [&](const Tensor& grad) { return grad.to(dtype); });

  // The reference also tells the outputs' dtypes, unless it only works in float64.
  Tensors narrow;
  try {
    narrow = reference(inputs);
  } catch (const Error&) {
    narrow = answer.outputs;
  }
  for (std::size_t i = 0; i < answer.outputs.size(); ++i) {
    const DType given = narrow.at(i).dtype();
    answer.outputs[i] = answer.outputs[i].to(given == float64 ? dtype : given);
  }
  return answer;
}

/// The inputs as they are, and then with each of their sizes in turn made 0 wherever it occurs.
/// Emptied inputs that the reference refuses are left out.
std::vector<Tensors> with_empty_shapes(const Function& reference, const Tensors& inputs) {
  std::set<std::int64_t> sizes;
  for (const Tensor& input : inputs) sizes.insert(input.shape().begin(), input.shape().end());
  sizes.erase(0);
  std::vector<Tensors> all{inputs};
  for (const std::int64_t size : sizes) {
    all.push_back(each(inputs, [&](Tensor input) {
      for (std::int64_t dim = 0; dim < input.dim(); ++dim) {
        if (input.size(dim) == size) input = input.slice(dim, 0, 0);
      }
      return input;
    }));
    try {
      reference(all.back());
    } catch (const Error&) {
      all.pop_back();
    }
  }
  return all;
}

void verify_in(DType dtype, const Function& op, const Function& reference, const Tensors& examples,
               const OpOptions& options) {
  const Tensors inputs = each(examples, [&](const Tensor& example) {
    if (!is_floating_point(example.dtype())) return example;
    return example.to(dtype).detach().requires_grad_(options.gradients && is_floating_point(dtype));
  });
  const Answer expected = expected_answer(op, reference, inputs, dtype, options);
  const Tolerance tolerance{is_floating_point(dtype) ? dtype : float32, options.slack};
  for (const Device device : options.devices) {
    within("on " + to_string(device), [&] {
      const Tensors moved = moved_to(device, inputs);
      verify_values(op, moved, expected, tolerance);
      verify_strides(op, moved, expected, tolerance);
      if (dtype == float64 && options.finite_differences) verify_slopes(op, moved, options.slack);
    });
  }
}

}  // namespace

std::vector<Device> devices() {
  return {cpu, cuda::is_available() ? cuda::device() : Device::parse("cpu:1")};
}

Tensor output_gradient(const Tensor& output, std::size_t position) {
  std::vector<double> values(output.numel());
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<double>((3 * i + position) % 7) / 4 - 0.625;
  return from_data(values, output.shape(), like(output));
}

void verify_same(const std::string& what, const Tensors& actual, const Tensors& expected,
                 Tolerance tolerance) {
  if (actual.size() != expected.size())
    refuse(what,
           std::to_string(actual.size()) + " tensors, expected " + std::to_string(expected.size()));
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const DType dtype = expected[i].dtype();
    const DType precision = is_floating_point(dtype) ? tolerance.precision : dtype;
    const double allowed = tolerance.slack * std::max(tolerance_of(dtype), tolerance_of(precision));
    refuse(what + ' ' + std::to_string(i),
           mismatch(actual[i], expected[i], {.rtol = allowed, .atol = allowed, .equal_nan = true}));
  }
}

void verify_values(const Function& op, const Tensors& inputs, const Answer& expected,
                   Tolerance tolerance) {
  const Tensors copies = changed(inputs, &Tensor::clone);
  const Tensors outputs = op(each(copies, &Tensor::detach));
  for (const Tensor& output : outputs) {
    if (!inputs.empty() && output.device() != inputs[0].device())
      refuse("an output is on another device than the inputs", to_string(output.device()));
  }
  verify_same("output", outputs, expected.outputs, tolerance);
  verify_same("after forward, input", copies, inputs, {.slack = 0});
  verify_answer(answer_of(op, copies, &Tensor::detach), expected, tolerance);
  verify_same("after backward, input", copies, inputs, {.slack = 0});
}

void verify_strides(const Function& op, const Tensors& inputs, const Answer& expected,
                    Tolerance tolerance) {
  for (const std::int64_t step : {1, 2}) {
    within(step == 1 ? "column-major" : "strided", [&] {
      const auto scatter = [&](const Tensor& x) { return scattered(x, step); };
      verify_answer(answer_of(op, inputs, scatter), expected, tolerance);
    });
  }
  within("expanded", [&] {
    const auto written_out = [](const Tensor& x) { return first_row_expanded(x).clone(); };
    verify_answer(answer_of(op, inputs, first_row_expanded), answer_of(op, inputs, written_out),
                  tolerance);
  });
}

void verify_slopes(const Function& op, const Tensors& inputs, double slack) {
  std::int64_t elements = 0;
  for (const Tensor& input : inputs) elements += input.requires_grad() ? input.numel() : 0;
  if (elements == 0) return;
  const Tensors outputs = op(inputs);
  const autograd::GradcheckOptions options{.atol = 1e-7 * slack, .rtol = 1e-6 * slack};
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].dtype() != float64 || outputs[i].numel() == 0) continue;
    const auto output = [&](const Tensors& at) { return op(at)[i]; };
    if (elements + outputs[i].numel() <= 1000) {
      autograd::gradcheck(output, inputs, options);
    } else {
      gradcheck_along_directions(output, inputs, options);
    }
  }
}

void verify_op(const Function& op, const Function& reference, const Tensors& inputs,
               const OpOptions& options) {
  if (options.dtypes.empty() || options.devices.empty())
    throw Error("needs at least one dtype and one device");
  const Tensors wide = each(inputs, [](const Tensor& input) {
    return input.detach().to(cpu).to(is_floating_point(input.dtype()) ? float64 : input.dtype());
  });
  if (reference(wide).empty()) throw Error("the reference returns no tensor");
  for (const Tensors& examples : with_empty_shapes(reference, wide)) {
    std::string shapes;
    for (const Tensor& example : examples) shapes += ' ' + to_string(example.shape());
    for (const DType dtype : options.dtypes)
      within(to_string(dtype) + shapes,
             [&] { verify_in(dtype, op, reference, examples, options); });
  }
}

}  // namespace shardgrad::testing
