#include "grading/checks.h"

#include <cmath>

#include "autograd.h"

namespace {

using namespace course;
using sg::Shape;

/// Records the same small program on a tape and in the library. Its ops need none of the student's.
struct Twins {
  Id leaf(const Tensor& value) {
    library.push_back(value.clone().requires_grad_());
    return tape.leaf(value);
  }

  /// The gradient of a sum is passed on without a copy, so several steps come to share a tensor.
  Id sum(const std::vector<Id>& inputs) {
    Tensor value = library[inputs[0]].clone();
    for (std::size_t i = 1; i < inputs.size(); ++i) value = value + library[inputs[i]];
    return record(value, inputs,
                  [count = inputs.size()](const Tensor& grad) { return Tensors(count, grad); });
  }

  /// a + sin(b), whose two gradients differ.
  Id bend(Id a, Id b) {
    return record(library[a] + sg::sin(library[b]), {a, b},
                  [y = tape[b]](const Tensor& grad) { return Tensors{grad, grad * sg::cos(y)}; });
  }

  Id total(Id a) {
    return record(library[a].sum(), {a}, [shape = tape[a].shape()](const Tensor& grad) {
      return Tensors{grad.expand(shape).clone()};
    });
  }

  Id record(const Tensor& value, const std::vector<Id>& inputs,
            const std::function<Tensors(const Tensor&)>& backward) {
    const Id id = library.size();
    library.push_back(value);
    return tape.record({value.detach().clone(), inputs, [=, this](const Tensor& grad) {
                          expect(++calls[id] == 1, fmt::format("step {} ran backward twice", id));
                          expect(grad.defined(), fmt::format("step {} was given no gradient", id));
                          return backward(grad);
                        }});
  }

  void compare(Id loss) {
    calls.clear();
    const Tensors yours = gradients(tape, loss);
    const Tensors due = sg::autograd::grad(
        {library[loss]}, library, {.grad_outputs = {}, .retain_graph = true, .allow_unused = true});
    expect(yours.size() == due.size(),
           fmt::format("there are {} gradients for {} steps", yours.size(), due.size()));
    for (Id id = 0; id < due.size(); ++id) {
      const std::string what = fmt::format("with step {} as the loss, step {}'s ", loss, id);
      expect_close(tape[id], library[id], what + "value");
      if (due[id].defined()) {
        expect_close(yours[id], due[id], what + "gradient");
      } else {
        expect(!yours[id].defined(), what + "gradient should be undefined");
      }
    }
  }

  Tape tape;
  Tensors library;
  std::map<Id, int> calls;
};

void check_tape() {
  for (const sg::DType dtype : {sg::float32, sg::float64}) {
    Twins twins;
    const Id x = twins.leaf(pattern({2, 3}, 1).to(dtype));
    const Id y = twins.leaf(pattern({2, 3}, 2).to(dtype));
    const Id lone = twins.leaf(pattern({1}, 3).to(dtype));
    const Id shared = twins.bend(x, y);
    const Id unused = twins.bend(shared, shared);
    const Id deep = twins.bend(twins.sum({shared, x}), twins.bend(y, shared));
    const Id loss = twins.total(twins.sum({deep, shared, deep, y}));
    const Id later_loss = twins.total(unused);
    for (const Id each : {loss, later_loss, loss, lone}) twins.compare(each);
  }
}

void check_unbroadcast() {
  const std::vector<std::pair<Shape, Shape>> cases{
      {{3, 4}, {3, 4}},       {{4}, {3, 4}},          {{3, 1}, {3, 4}},    {{1, 3}, {3, 3}},
      {{3}, {3, 3, 3}},       {{1, 3, 1}, {2, 3, 4}}, {{3, 1}, {2, 3, 4}}, {{4}, {1, 1, 4}},
      {{1, 4}, {2, 5, 1, 4}}, {{1}, {2, 3}},          {{}, {2, 3}},        {{}, {}}};
  for (const auto& [from, to] : cases) {
    const std::string call = fmt::format("{} unbroadcast to {}", to_string(to), to_string(from));
    const Tensor grad = pattern(to, 1);
    const Tensor yours = unbroadcast(grad, from);
    const Tensor x = sg::zeros(from).requires_grad_();
    x.expand(to).backward(pattern(to, 1));
    expect_close(yours, x.grad(), call);
    expect_close(grad, pattern(to, 1), "the argument of " + call);
  }
}

void check_op(const std::string& name, Id (*op)(Tape&, Id, Id),
              Tensor (*formula)(const Tensor&, const Tensor&),
              const std::vector<std::pair<Shape, Shape>>& cases) {
  for (const auto& [left, right] : cases) {
    const std::string call =
        fmt::format("{} of {} and {}", name, to_string(left), to_string(right));
    Tape tape;
    const Id b = tape.leaf(pattern(right, 2));
    const Id a = tape.leaf(pattern(left, 1));
    const Id result = op(tape, a, b);
    expect(result == 2 && tape.steps.size() == 3, name + " should record one step, and return it");
    // The steps move when the tape grows, so a backward that refers to one would be left dangling.
    for (int i = 0; i < 20; ++i) tape.leaf(sg::zeros({}));

    const Tensors inputs{pattern(right, 2).requires_grad_(), pattern(left, 1).requires_grad_()};
    const Tensor expected = formula(inputs[a], inputs[b]);
    expected.backward(pattern(expected.shape(), 3));
    const Step& step = tape.steps[result];
    expect(step.inputs == std::vector{a, b} || step.inputs == std::vector{b, a},
           name + " should list its two inputs");
    const Tensor grad = pattern(expected.shape(), 3);
    for (int round = 0; round < 2; ++round) {
      const Tensors parts = step.backward(grad);
      expect(parts.size() == 2, "the backward of " + name + " should return two gradients");
      for (int i = 0; i < 2; ++i) {
        const Id input = step.inputs[i];
        const std::string which = fmt::format("{} in the {}", input == a ? "a" : "b", call);
        expect_close(parts[i], inputs[input].grad(), "the gradient of " + which);
        expect_close(tape[input], inputs[input], "after backward, " + which);
      }
      expect_close(grad, pattern(grad.shape(), 3), "after backward, its argument");
      expect_close(step.value, expected, "the " + call);
    }
  }
}

void check_multiply() {
  check_op("multiplication", multiply, [](const Tensor& a, const Tensor& b) { return a * b; },
           {{{2, 3}, {2, 3}}, {{4, 3}, {3}}, {{3, 1}, {1, 3}}, {{}, {2, 5}}, {{2, 1, 4}, {3, 1}}});
}

void check_product() {
  check_op("product", product, sg::matmul,
           {{{3, 3}, {3, 3}},
            {{2, 3}, {3, 5}},
            {{1, 4}, {4, 1}},
            {{4, 2, 3}, {4, 3, 5}},
            {{4, 2, 3}, {3, 5}},
            {{2, 3}, {4, 3, 5}},
            {{2, 1, 3, 4}, {5, 4, 2}}});
}

/// Calls `function`, and counts the tensors that its ops save for backward.
std::pair<Tensor, int> counting_saved(Tensor (*function)(const Tensor&), const Tensor& x) {
  int saved = 0;
  const sg::SavedTensorHooks hooks([&](const Tensor& tensor) {
    ++saved;
    return [kept = tensor.detach()] { return kept; };
  });
  const Tensor result = function(x);
  return {result, saved};
}

/// A hook moves what the op saves out of the library's memory, and brings it back times `factor`.
Tensor softplus_with_hook(const Tensor& x, double factor) {
  const sg::SavedTensorHooks hooks([factor](const Tensor& saved) {
    return [factor, values = saved.to_vector<double>(), dtype = saved.dtype()] {
      return (sg::from_data(values) * factor).to(dtype);
    };
  });
  return own_softplus(x);
}

void check_use_of_saved() {
  const Tensor x = pattern({1000}).requires_grad_();
  const auto gradient = [&](double factor) {
    return sg::autograd::grad({softplus_with_hook(x, factor).sum()}, {x})[0];
  };
  expect(!sg::allclose(gradient(1), gradient(0.5)),
         "a hook changed the saved tensor, and the gradient stayed the same; backward must read "
         "back.saved(0), and not a captured tensor");

  const std::int64_t before = sg::memory_stats().live_bytes;
  const Tensor loss = softplus_with_hook(x + 1, 1).sum();
  expect(sg::memory_stats().live_bytes - before < 1000,
         "a hook moved the saved tensor away, but the op still holds memory; its backward must "
         "capture no tensor");
}

void check_softplus() {
  for (const sg::DType dtype : {sg::float32, sg::float64}) {
    Tensors inputs{3 * pattern({3, 4}).transpose(0, 1)};
    for (const double value : {0.0, 12.0, 100.0, 1000.0, -8.0, -1000.0})
      inputs.push_back(sg::tensor({value, -4.0}));
    // The tolerance goes by the largest element, so these tiny results must stand alone.
    for (const double value : {-20.0, -50.0}) inputs.push_back(sg::full({1}, value));
    for (const Tensor& input : inputs) {
      const std::string of = input.dim() == 1 ? fmt::format("{}", input[0].item()) : "a matrix";
      const Tensor x = input.to(dtype).clone().requires_grad_();
      const Tensor twin = input.to(dtype).clone().requires_grad_();
      const auto [yours, saved] = counting_saved(own_softplus, x);
      const Tensor expected = sg::softplus(twin);
      expect_close(yours, expected, "the softplus of " + of, 1e-3);
      expect(yours.requires_grad(), "the result is not connected to x");
      expect(saved == 1, fmt::format("own_softplus saved {} tensors, and should save 1", saved));
      yours.backward(pattern(x.shape(), 1).to(dtype));
      expected.backward(pattern(x.shape(), 1).to(dtype));
      expect_close(x.grad(), twin.grad(), "the gradient at " + of, 1e-3);
      expect_close(x, twin, "after backward, x");
    }
  }
  expect_close(own_softplus(pattern({5})), sg::softplus(pattern({5})),
               "the softplus of a tensor that needs no gradient");
  sg::autograd::gradcheck([](const Tensors& x) { return own_softplus(x[0]) * x[0]; },
                          {pattern({4}).to(sg::float64).requires_grad_()});
  check_use_of_saved();
}

void measure_tape() {
  Tape tape;
  const Id x = tape.leaf(pattern({64, 32}));
  const Id weight = tape.leaf(pattern({32, 16}));
  const Id bias = tape.leaf(pattern({16}));
  const Id layer = add(tape, product(tape, x, weight), bias);
  const Id columns = product(tape, tape.leaf(sg::ones({1, 64})), layer);
  const Tensors grads = gradients(tape, product(tape, columns, tape.leaf(sg::ones({16, 1}))));
  fmt::print("The sum of x W + bias: the bias's gradient has the shape {}, and begins with {}\n\n",
             to_string(grads[bias].shape()), grads[bias][0].item());
}

void measure() {
  measure_tape();
  const std::vector<std::pair<std::string, Tensor (*)(const Tensor&)>> versions{
      {"first formula", [](const Tensor& x) { return sg::log(1 + sg::exp(x)); }},
      {"second formula",
       [](const Tensor& x) { return sg::relu(x) + sg::log1p(sg::exp(-sg::abs(x))); }},
      {"your op", own_softplus}};
  fmt::print("softplus         at -20  at 1000  slope at 1000  slope at 0  tensors saved\n");
  for (const auto& [name, function] : versions) {
    const Tensor x = sg::tensor({1000.0, 0.0, -20.0}).requires_grad_();
    const auto [y, saved] = counting_saved(function, x);
    y.sum().backward();
    fmt::print("{:15}{:>8.2g}{:>9}{:>15}{:>12}{:>15}\n", name, y[2].item(), y[0].item(),
               std::abs(x.grad()[0].item()), x.grad()[1].item(), saved);
  }
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"tape", check_tape},
                     {"unbroadcast", check_unbroadcast},
                     {"multiply", check_multiply},
                     {"product", check_product},
                     {"softplus", check_softplus}},
                    measure);
}
