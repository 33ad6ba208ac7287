// The handout is docs/course/03_checkpointing.md, and checkpointing.h says what each function must
// do.

#include "checkpointing.h"

#include <algorithm>

Tensor recompute(const Segment& segment, const Tensor& x) {
  // BEGIN SOLUTION
  // With the parameters among its inputs, the op is recorded even if x needs no gradient.
  Tensors inputs{x};
  inputs.insert(inputs.end(), segment.parameters.begin(), segment.parameters.end());
  sg::autograd::Op op("recompute", inputs);
  op.save({x});
  return op.finish(segment.forward(x), [forward = segment.forward](sg::autograd::Backward& back) {
    const sg::EnableGrad recording;
    const Tensor input = back.saved(0).detach().requires_grad_(back.needs_grad(0));
    forward(input).backward(back.grad());  // This pass also reaches the parameters.
    back.add_grad(0, input.grad());
  });
  // END SOLUTION
}

Tensor run_in_segments(const std::vector<Segment>& layers, const std::vector<int>& lengths,
                       Tensor x) {
  // BEGIN SOLUTION
  auto first = layers.begin();
  for (const int length : lengths) {
    const std::vector<Segment> own(first, first + length);
    first += length;
    Segment segment;
    segment.forward = [own](Tensor h) {
      for (const Segment& layer : own) h = layer.forward(h);
      return h;
    };
    for (const Segment& layer : own)
      for (const Tensor& parameter : layer.parameters) segment.parameters.push_back(parameter);
    x = recompute(segment, x);
  }
  return x;
  // END SOLUTION
}

std::vector<int> plan(int depth, int kept) {
  // BEGIN SOLUTION
  for (int peak = 1;; ++peak) {
    std::vector<int> lengths;
    int left = depth;
    for (int place = 1; left > 0 && peak - place >= kept; ++place) {
      lengths.push_back(std::min(left, (peak - place) / kept));
      left -= lengths.back();
    }
    if (left == 0) return lengths;
  }
  // END SOLUTION
}

Function repeatable(const Function& function) {
  // BEGIN SOLUTION
  const auto draw_seed = [] { return sg::randint(0, 1LL << 32, {}).item<std::int64_t>(); };
  return [function, draw_seed, seed = draw_seed()](const Tensor& x) {
    const std::int64_t afterwards = draw_seed();
    sg::manual_seed(seed);
    Tensor result = function(x);
    sg::manual_seed(afterwards);
    return result;
  };
  // END SOLUTION
}
