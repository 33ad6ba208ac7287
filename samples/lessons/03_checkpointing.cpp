// Gradient checkpointing: keep only a segment's input, and run it again for backward.

#include "lesson.h"

using Segment = std::function<Tensor(const Tensor&)>;

// Exercise: one op that stands for the whole segment. Inside an op, nothing is recorded.
Tensor recompute(const Segment& segment, const Tensor& x) {
  sg::autograd::Op op("recompute", {x});
  op.save({x});
  return op.finish(segment(x), [segment](sg::autograd::Backward& back) {
    const sg::EnableGrad recording;
    const Tensor input = back.saved(0).detach().requires_grad_();
    segment(input).backward(back.grad());  // which also reaches the segment's parameters
    back.add_grad(0, input.grad());
  });
}

struct Result {
  Tensor first_gradient;
  std::int64_t peak_bytes;
  std::int64_t layers_run;
};

/// 64 layers, in segments of `length`, each of which goes through `call`.
Result run(std::int64_t length, const std::function<Tensor(const Segment&, const Tensor&)>& call) {
  const auto network = make_network();
  std::int64_t layers_run = 0;
  Tensor x = make_batch(1000).requires_grad_();
  sg::reset_peak_memory_stats();
  for (std::int64_t first = 0; first < 64; first += length) {
    const auto segment = [&, first](Tensor h) {
      for (std::int64_t i = first; i < first + length; ++i, ++layers_run)
        h = h + sg::tanh((*network->layers)[i % 8](h)) / 8;
      return h;
    };
    x = call(segment, x);
  }
  loss_of(std::exchange(x, {})).backward();
  return {network.parameters()[0].grad(), sg::memory_stats().peak_bytes, layers_run};
}

int main() {
  return grade(1, [](ProcessGroup& /*world*/) {
    const auto show = [](const std::string& name, const Result& result) {
      fmt::print("{:30}{:8.0f} kB{:6} layers run\n", name, kilobytes(result.peak_bytes),
                 result.layers_run);
    };
    const Result plain =
        run(64, [](const Segment& segment, const Tensor& x) { return segment(x); });
    show("keeping everything", plain);

    // Memory is the segments' inputs plus one segment's insides: least near the square root.
    for (const std::int64_t length : {1, 2, 4, 8, 16, 32}) {
      const Result yours = run(length, recompute);
      show(fmt::format("segments of {}", length), yours);
      expect_close(yours.first_gradient, plain.first_gradient, "the gradient");
      expect(yours.peak_bytes < plain.peak_bytes * 2 / 3,
             "recomputing saves a third of the memory");
    }

    const Result library =
        run(8, [](const Segment& segment, const Tensor& x) { return sg::checkpoint(segment, x); });
    show("sg::checkpoint, segments of 8", library);
    expect_close(run(8, recompute).first_gradient, library.first_gradient,
                 "the gradient beside the library's");
  });
}
