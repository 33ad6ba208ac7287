// Tensor parallelism: split one layer by its outputs and the next by its inputs, and nothing has to
// travel between the two.

#include "lesson.h"

Tensor summed(const Tensor& x, const ProcessGroup& world) {
  Tensor sum = x.clone();
  world.all_reduce(sum);
  return sum;
}

// Exercise: all ranks have `x`, and each uses it for its part, so their gradients add up.
Tensor enter(const Tensor& x, const ProcessGroup& world) {
  sg::autograd::Op op("enter", {x});
  return op.finish(
      x, [world](sg::autograd::Backward& back) { back.add_grad(0, summed(back.grad(), world)); });
}

// Exercise: the result is the sum of the parts, so each part's gradient is the result's.
Tensor leave(const Tensor& part, const ProcessGroup& world) {
  sg::autograd::Op op("leave", {part});
  return op.finish(summed(part, world),
                   [](sg::autograd::Backward& back) { back.add_grad(0, back.grad()); });
}

struct FeedForward : sg::nn::Module {
  Tensor forward(const Tensor& x) const { return down(sg::relu(up(x))); }

  sg::nn::Handle<sg::nn::Linear> up = add<sg::nn::Linear>("up", width, 4 * width);
  sg::nn::Handle<sg::nn::Linear> down = add<sg::nn::Linear>("down", 4 * width, width);
};

struct SplitFeedForward {
  // Exercise: keep this rank's part of the hidden features. Weights are [outputs, inputs].
  SplitFeedForward(const FeedForward& whole, ProcessGroup group)
      : world(std::move(group)), down_bias(whole.down->bias.detach()) {
    const auto own = [&](const Tensor& tensor, int dim) {
      return tensor.detach().chunk(world.size(), dim)[world.rank()].clone().requires_grad_();
    };
    up_weight = own(whole.up->weight, 0);
    up_bias = own(whole.up->bias, 0);
    down_weight = own(whole.down->weight, 1);
  }

  // Exercise: mind that the last bias counts only once.
  Tensor operator()(const Tensor& x) const {
    const Tensor hidden = sg::relu(sg::linear(enter(x, world), up_weight, up_bias));
    return leave(sg::linear(hidden, down_weight), world) + down_bias;
  }

  ProcessGroup world;
  Tensor up_weight, up_bias, down_weight, down_bias;
};

int main() {
  return grade(4, [](ProcessGroup& world) {
    sg::manual_seed(0);
    const auto library = sg::nn::make<FeedForward>();
    const SplitFeedForward yours(*library, world);
    sg::dist::parallelize(
        *library, world,
        {{"up", sg::dist::TensorSplit::columns}, {"down", sg::dist::TensorSplit::rows}});

    const Tensor x = make_batch(16).requires_grad_();
    const sg::dist::CommStats before = world.stats();
    const Tensor y = yours(x);
    loss_of(y).backward();
    const sg::dist::CommStats after = world.stats();
    if (world.rank() == 0) {
      fmt::print("each rank has weights {} and {} of [256, 64] and [64, 256]\n",
                 to_string(yours.up_weight.shape()), to_string(yours.down_weight.shape()));
      fmt::print(
          "{} all-reduces send {:.0f} kB, which grows with the batch and not with the weights\n",
          after.all_reduces - before.all_reduces, kilobytes(after.bytes_sent - before.bytes_sent));
    }

    const Tensor same_x = x.detach().requires_grad_();
    const Tensor expected = library(same_x);
    loss_of(expected).backward();
    expect_close(y, expected, "the output");
    expect_close(x.grad(), same_x.grad(), "the input's gradient");
    expect_close(yours.up_weight.grad(), library->up->weight.grad(), "the first weight's gradient");
  });
}
