#pragma once

#include <utility>

#include "grading/lesson.h"

/// A place on the tape.
using Id = std::size_t;

struct Step {
  Tensor value;
  std::vector<Id> inputs;  // earlier steps, none for a leaf; one may be listed twice
  /// Takes the gradient of `value`, and returns one for each input, in that input's shape. It
  /// changes no tensor, and may return `grad` itself. It is empty for a leaf.
  std::function<Tensors(const Tensor& grad)> backward;
};

/// The ops in the order in which they ran. Its tensors are all float32 or all float64.
struct Tape {
  Id record(Step step) {
    steps.push_back(std::move(step));
    return steps.size() - 1;
  }
  Id leaf(const Tensor& value) { return record({value, {}, {}}); }
  Tensor operator[](Id id) const { return steps[id].value; }

  std::vector<Step> steps;
};

/// The gradient of `loss`, whose value has one element, for every step of the tape. It is an
/// undefined tensor for the steps that `loss` does not depend on. No step's `backward` runs twice,
/// and no tensor is changed.
Tensors gradients(const Tape& tape, Id loss);

/// A tensor of `shape` was broadcast, and `grad` is the gradient of the result. Returns that of
/// the tensor itself, and leaves `grad` unchanged.
Tensor unbroadcast(const Tensor& grad, const sg::Shape& shape);

/// The first op, as an example of the others.
inline Id add(Tape& tape, Id a, Id b) {
  const auto backward = [left = tape[a].shape(), right = tape[b].shape()](const Tensor& grad) {
    return Tensors{unbroadcast(grad, left), unbroadcast(grad, right)};
  };
  return tape.record({tape[a] + tape[b], {a, b}, backward});
}

/// Records one step for a * b, element by element. The shapes broadcast.
Id multiply(Tape& tape, Id a, Id b);

/// Records one step for the matrix product of [..., m, k] and [..., k, n]. The dimensions in front,
/// if there are any, broadcast.
Id product(Tape& tape, Id a, Id b);

/// log(1 + exp(x)) as one op of the library's autograd, for float32 or float64. Its value and
/// gradient are right to three digits for every finite x, even where they are as tiny as at -50.
/// It saves one tensor, with `Op::save`. Backward reads that from `back.saved`, and captures none.
Tensor own_softplus(const Tensor& x);
