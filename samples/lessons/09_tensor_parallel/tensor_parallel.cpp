// The handout is docs/course/09_tensor_parallel.md, and tensor_parallel.h has the contracts.

#include "tensor_parallel.h"

#include <algorithm>

// BEGIN HELPERS
namespace {

Tensor summed(const Tensor& x, const ProcessGroup& world) {
  Tensor sum = x.clone();
  world.all_reduce(sum);
  return sum;
}

Tensor new_leaf(const Tensor& values) { return values.detach().clone().requires_grad_(); }

}  // namespace
// END HELPERS

Tensor enter(const Tensor& x, const ProcessGroup& world) {
  // BEGIN SOLUTION
  sg::autograd::Op op("enter", {x});
  return op.finish(
      x, [world](sg::autograd::Backward& back) { back.add_grad(0, summed(back.grad(), world)); });
  // END SOLUTION
}

Tensor leave(const Tensor& part, const ProcessGroup& world) {
  // BEGIN SOLUTION
  sg::autograd::Op op("leave", {part});
  return op.finish(summed(part, world),
                   [](sg::autograd::Backward& back) { back.add_grad(0, back.grad()); });
  // END SOLUTION
}

FeedForward take_share(const FeedForward& whole, const ProcessGroup& world) {
  // BEGIN SOLUTION
  const std::int64_t hidden = whole.up_bias.numel();
  const auto start_of = [&](std::int64_t rank) {
    return rank * (hidden / world.size()) + std::min(rank, hidden % world.size());
  };
  const std::int64_t start = start_of(world.rank());
  const std::int64_t end = start_of(world.rank() + 1);
  return {.up_weight = new_leaf(whole.up_weight.slice(0, start, end)),
          .up_bias = new_leaf(whole.up_bias.slice(0, start, end)),
          .down_weight = new_leaf(whole.down_weight.slice(1, start, end)),
          .down_bias = new_leaf(whole.down_bias)};
  // END SOLUTION
}

Tensor split_forward(const FeedForward& share, const Tensor& x, const ProcessGroup& world) {
  // BEGIN SOLUTION
  const Tensor hidden = sg::gelu(sg::linear(enter(x, world), share.up_weight, share.up_bias));
  // The last bias comes after the sum, which would otherwise count it once for each rank.
  return leave(sg::linear(hidden, share.down_weight), world) + share.down_bias;
  // END SOLUTION
}
