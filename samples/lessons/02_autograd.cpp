// Reverse-mode differentiation: write down each op as it runs, then go through the list backwards.

#include <map>

#include "lesson.h"

class Tape {
 public:
  using Id = std::size_t;
  /// From the gradient of an op's result, those of its inputs.
  using Backward = std::function<Tensors(const Tensor& grad)>;

  Id record(Tensor value, std::vector<Id> inputs = {}, Backward backward = {}) {
    steps_.push_back({std::move(value), std::move(inputs), std::move(backward)});
    return steps_.size() - 1;
  }
  Tensor operator[](Id id) const { return steps_[id].value; }

  // Exercise: a value that was used twice gets the sum of both gradients.
  std::map<Id, Tensor> gradients(Id loss) const {
    std::map<Id, Tensor> grads{{loss, sg::ones_like(steps_[loss].value)}};
    for (Id id = loss + 1; id-- > 0;) {
      if (!grads.contains(id) || !steps_[id].backward) continue;
      const Tensors parts = steps_[id].backward(grads[id]);
      for (std::size_t i = 0; i < parts.size(); ++i) {
        Tensor& total = grads[steps_[id].inputs[i]];
        total = total.defined() ? total + parts[i] : parts[i];
      }
    }
    return grads;
  }

 private:
  struct Step {
    Tensor value;
    std::vector<Id> inputs;
    Backward backward;
  };
  std::vector<Step> steps_;
};

// Exercise: the backward of each op. What it captures is what an op "saves".
Tape::Id product(Tape& tape, Tape::Id a, Tape::Id b) {
  return tape.record(
      sg::matmul(tape[a], tape[b]), {a, b}, [x = tape[a], y = tape[b]](const Tensor& grad) {
        return Tensors{sg::matmul(grad, y.transpose(0, 1)), sg::matmul(x.transpose(0, 1), grad)};
      });
}

Tape::Id softplus(Tape& tape, Tape::Id a) {
  return tape.record(log1p(exp(tape[a])), {a},
                     [x = tape[a]](const Tensor& grad) { return Tensors{grad * sigmoid(x)}; });
}

Tape::Id total(Tape& tape, Tape::Id a) {
  return tape.record(tape[a].sum(), {a}, [shape = tape[a].shape()](const Tensor& grad) {
    return Tensors{grad.expand(shape)};
  });
}

// Exercise: the same op for the library's own tape.
Tensor softplus(const Tensor& x) {
  sg::autograd::Op op("softplus", {x});
  op.save({x});
  return op.finish(log1p(exp(x)), [](sg::autograd::Backward& back) {
    back.add_grad(0, back.grad() * sigmoid(back.saved(0)));
  });
}

int main() {
  return grade(1, [](ProcessGroup& /*world*/) {
    const Tensor x = sg::randn({2, 3}, {.dtype = sg::float64});
    const Tensor weight = sg::randn({3, 3}, {.dtype = sg::float64, .requires_grad = true});
    sg::autograd::gradcheck([](const Tensors& inputs) { return softplus(inputs[0]); }, {weight});

    const Tensor loss = sg::matmul(softplus(sg::matmul(x, weight)), weight).sum();
    fmt::print("The library's graph, for Graphviz:\n{}",
               sg::autograd::to_dot({loss}, {{"weight", weight}}));
    loss.backward();

    Tape tape;
    const Tape::Id w = tape.record(weight.detach());
    const Tape::Id own_loss =
        total(tape, product(tape, softplus(tape, product(tape, tape.record(x), w)), w));
    expect_close(tape.gradients(own_loss)[w], weight.grad(), "the weight's gradient");
  });
}
