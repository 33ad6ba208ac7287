#include "grading/checks.h"

#include <array>

#include "tensor_parallel.h"

namespace {

using namespace course;
using Counts = std::vector<std::int64_t>;

constexpr std::array names{"up_weight", "up_bias", "down_weight", "down_bias"};

Tensors tensors_of(const FeedForward& block) {
  return {block.up_weight, block.up_bias, block.down_weight, block.down_bias};
}

std::int64_t bytes_of(const FeedForward& block) { return 4 * floats_in(tensors_of(block)); }

FeedForward make_block(std::int64_t width, std::int64_t hidden, int seed = 0) {
  FeedForward block{pattern({hidden, width}, seed + 1) / 2, pattern({hidden}, seed + 2),
                    pattern({width, hidden}, seed + 3) / 2, pattern({width}, seed + 4)};
  for (const Tensor& tensor : tensors_of(block)) tensor.requires_grad_();
  return block;
}

/// Compares what is sent from its construction on with what the library's all-reduce sends.
class Traffic {
 public:
  explicit Traffic(const ProcessGroup& world) : world_(world), before_(world.stats()) {}

  void expect_all_reduces(std::int64_t due, const sg::Shape& shape, const std::string& what) {
    const sg::dist::CommStats after = world_.stats();
    const std::int64_t calls = after.all_reduces - before_.all_reduces;
    // A single rank has nothing to add, and may skip its all-reduces.
    expect(world_.size() == 1 || calls == due,
           fmt::format("{} made {} all-reduces, and should make {}", what, calls, due));
    world_.all_reduce(sg::zeros(shape));
    const std::int64_t enough = due * (world_.stats().bytes_sent - after.bytes_sent);
    expect(after.bytes_sent - before_.bytes_sent <= enough,
           fmt::format("{} sent {} bytes, and {} are enough", what,
                       after.bytes_sent - before_.bytes_sent, enough));
    before_ = world_.stats();
  }

 private:
  ProcessGroup world_;
  sg::dist::CommStats before_;
};

void expect_history(const Tensor& tensor, const std::string& what) {
  expect(tensor.requires_grad(), what + " has no history: is something detached?");
}

void expect_gradient(const Tensor& leaf, const std::string& what) {
  expect(leaf.grad().defined(),
         what + " is undefined: is something detached, or unused on this rank?");
}

/// A leaf with the values of `x`, whose first and last dimensions are swapped in memory.
Tensor strided(const Tensor& x) {
  return x.detach().transpose(0, -1).clone().transpose(0, -1).requires_grad_();
}

/// Values of the shape [5, 3]. For an odd `layout` they are not contiguous.
Tensor laid_out(int seed, int layout) {
  return layout % 2 == 0 ? pattern({5, 3}, seed) : pattern({3, 5}, seed).transpose(0, 1);
}

Tensor sum_over_ranks(int layout, const ProcessGroup& world) {
  Tensor sum = sg::zeros({5, 3});
  for (int rank = 0; rank < world.size(); ++rank) sum += laid_out(rank, layout);
  return sum;
}

void check_enter() {
  for (const int ranks : {1, 2, 3, 5})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const std::string call = fmt::format("enter on {} ranks", ranks);
      for (const int layout : {0, 1}) {
        const Tensor x = laid_out(9, layout).requires_grad_();
        Traffic traffic(world);
        const Tensor entered = enter(x, world);
        expect_close(entered, laid_out(9, layout), "the result of " + call);
        expect_history(entered, "the result of " + call);
        traffic.expect_all_reduces(0, x.shape(), "the forward of " + call);

        // The second use of x is outside the split, as a residual connection is, and counts once.
        sg::autograd::backward({entered, x * 2}, {laid_out(world.rank(), layout), laid_out(8, 0)});
        expect_close(x.grad(), sum_over_ranks(layout, world) + laid_out(8, 0) * 2,
                     "the gradient of an x that is used both by and beside " + call);
        traffic.expect_all_reduces(1, x.shape(), "the backward of " + call);
      }

      // Backward copies a gradient that its caller holds, and a copy is contiguous. The backward of
      // a transpose gives a view that nobody else holds, which arrives as it is.
      const Tensor x = pattern({5, 3}).requires_grad_();
      sg::sum(enter(x, world).transpose(0, 1) * pattern({3, 5}, world.rank())).backward();
      expect_close(x.grad(), sum_over_ranks(1, world),
                   "the gradient of x when the result of " + call + " is transposed");
    });
}

void check_leave() {
  for (const int ranks : {1, 2, 3, 5})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const std::string call = fmt::format("leave on {} ranks", ranks);
      for (const int layout : {0, 1}) {
        const Tensor part = laid_out(world.rank(), layout).requires_grad_();
        Traffic traffic(world);
        const Tensor sum = leave(part, world);
        expect_close(sum, sum_over_ranks(layout, world), "the result of " + call);
        expect_close(part, laid_out(world.rank(), layout), "`part` itself after " + call);
        expect_history(sum, "the result of " + call);
        traffic.expect_all_reduces(1, part.shape(), "the forward of " + call);

        sum.backward(laid_out(8, layout));
        expect_close(part.grad(), laid_out(8, layout), "the gradient from " + call);
        traffic.expect_all_reduces(0, part.shape(), "the backward of " + call);
      }
    });
}

/// The ranks' tensors of that name as one, with the hidden features in the order of the ranks.
Tensor joined(const Tensor& own, const std::string& name, const ProcessGroup& world) {
  if (name == "down_bias") return own;
  if (name == "down_weight") return world.all_gather(own.detach().transpose(0, 1)).transpose(0, 1);
  return world.all_gather(own.detach());
}

void check_share_of(const Counts& counts, const ProcessGroup& world) {
  constexpr std::int64_t width = 64;
  std::int64_t hidden = 0;
  for (const std::int64_t count : counts) hidden += count;
  const std::string where =
      fmt::format("this rank's share of {} hidden features on {} ranks", hidden, world.size());

  const std::int64_t held_before = sg::memory_stats().live_bytes;
  const std::int64_t sent_before = world.stats().bytes_sent;
  const FeedForward share = take_share(make_block(width, hidden), world);
  const std::int64_t held = sg::memory_stats().live_bytes - held_before;
  expect(world.stats().bytes_sent == sent_before, "take_share should send nothing");

  const Tensors own = tensors_of(share);
  const Tensors shaped = tensors_of(make_block(width, counts[world.rank()]));
  for (std::size_t i = 0; i < own.size(); ++i) {
    const std::string what = fmt::format("{} in {}", names.at(i), where);
    expect(own[i].defined(), what + " is undefined");
    expect(own[i].shape() == shaped[i].shape(),
           fmt::format("{} has the shape {}, and should have {}", what, to_string(own[i].shape()),
                       to_string(shaped[i].shape())));
    expect(own[i].is_leaf() && own[i].requires_grad(),
           what + " should be a leaf that needs a gradient");
  }
  // The allocator rounds each tensor's size up a little.
  expect(held <= bytes_of(share) * 5 / 4 + 1024,
         fmt::format("{} has {} bytes, but keeps {} alive: is it a view of the whole?", where,
                     bytes_of(share), held));

  FeedForward whole = make_block(width, hidden);
  whole.up_weight = strided(whole.up_weight);
  whole.down_weight = strided(whole.down_weight);
  const Tensors second = tensors_of(take_share(whole, world));
  const Tensors expected = tensors_of(make_block(width, hidden));
  for (std::size_t i = 0; i < own.size(); ++i) {
    expect_close(joined(own[i], names.at(i), world), expected[i],
                 fmt::format("{}, joined from {} ranks,", names.at(i), world.size()));
    expect_close(second[i], own[i],
                 fmt::format("{} in {}, if the weights are not contiguous,", names.at(i), where));
    second[i].detach().fill_(7);
    expect(sg::allclose(tensors_of(whole)[i], expected[i]),
           fmt::format("writing to {} in {} changes the whole block", names.at(i), where));
  }
}

void check_share() {
  for (const Counts& counts : {Counts{6}, Counts{8, 8}, Counts{14, 13, 13}, Counts{3, 2, 2, 2},
                               Counts{8, 8, 7, 7, 7}, Counts{1, 1, 1, 0, 0}})
    on_ranks(static_cast<int>(counts.size()),
             [&](ProcessGroup& world) { check_share_of(counts, world); });
}

/// A share with values that no other rank's has, but for `down_bias`.
FeedForward make_share(std::int64_t width, std::int64_t hidden, int seed,
                       const ProcessGroup& world) {
  FeedForward share = make_block(width, hidden, seed + 10 * world.rank());
  share.down_bias = pattern({width}, seed).requires_grad_();
  return share;
}

Tensors join_block(const FeedForward& share, const ProcessGroup& world) {
  Tensors whole = tensors_of(share);
  for (std::size_t i = 0; i < whole.size(); ++i)
    whole[i] = joined(whole[i], names.at(i), world).detach().clone().requires_grad_();
  return whole;
}

Tensor plain_forward(const Tensors& whole, const Tensor& x) {
  return sg::linear(sg::gelu(sg::linear(x, whole[0], whole[1])), whole[2], whole[3]);
}

/// Two blocks run one after the other, the second with a residual connection.
void check_two_blocks(std::int64_t own_hidden, const sg::Shape& shape, const ProcessGroup& world) {
  const std::array shares{make_share(shape[-1], own_hidden, 0, world),
                          make_share(shape[-1], own_hidden, 5, world)};
  const std::array wholes{join_block(shares[0], world), join_block(shares[1], world)};
  const std::string where = fmt::format("on {} ranks", world.size());

  const Tensor plain_x = pattern(shape, 7).requires_grad_();
  const Tensor plain_middle = plain_forward(wholes[0], plain_x);
  const Tensor expected = plain_middle + plain_forward(wholes[1], plain_middle);
  expected.backward(pattern(shape, 8));

  const Tensor x = strided(pattern(shape, 7));
  Traffic traffic(world);
  const Tensor middle = split_forward(shares[0], x, world);
  expect_close(middle, plain_middle, "the output " + where);
  expect_close(x, plain_x, "`x` itself after a forward " + where);
  expect_history(middle, "the output " + where);
  traffic.expect_all_reduces(1, shape, "the forward of a block " + where);
  const Tensor output = middle + split_forward(shares[1], middle, world);
  expect_close(output, expected, "the output of a second block " + where);
  traffic.expect_all_reduces(1, shape, "the forward of a second block " + where);

  output.backward(pattern(shape, 8));
  for (const int block : {1, 0})
    for (int i = 3; i >= 0; --i)
      expect_gradient(
          tensors_of(shares.at(block))[i],
          fmt::format("the gradient of {} in block {} of 2 {}", names.at(i), block + 1, where));
  expect_gradient(x, "the gradient of x " + where);
  expect_close(x.grad(), plain_x.grad(), "the gradient of x " + where);
  traffic.expect_all_reduces(2, shape, "the backward of two blocks " + where);
  for (const int block : {1, 0})
    for (int i = 3; i >= 0; --i)
      expect_close(
          joined(tensors_of(shares.at(block))[i].grad(), names.at(i), world),
          wholes.at(block)[i].grad(),
          fmt::format("the gradient of {} in block {} of 2 {}", names.at(i), block + 1, where));
}

struct Cost {
  std::int64_t all_reduces;
  std::int64_t bytes_sent;
  std::int64_t extra_bytes_held;
};

Cost cost_of_step(const FeedForward& share, std::int64_t tokens, const ProcessGroup& world) {
  const Tensor x = pattern({tokens, share.down_bias.numel()}).requires_grad_();
  const sg::dist::CommStats before = world.stats();
  const std::int64_t held =
      extra_bytes_held([&] { sg::sum(split_forward(share, x, world)).backward(); });
  return {.all_reduces = world.stats().all_reduces - before.all_reduces,
          .bytes_sent = world.stats().bytes_sent - before.bytes_sent,
          .extra_bytes_held = held};
}

void check_forward() {
  for (const Counts& counts : {Counts{5}, Counts{4, 4}, Counts{2, 7, 3}, Counts{2, 1, 0, 3, 1}})
    on_ranks(static_cast<int>(counts.size()), [&](ProcessGroup& world) {
      check_two_blocks(counts[world.rank()], {5, 6}, world);
      check_two_blocks(counts[world.rank()], {2, 3, 4}, world);
    });

  on_ranks(8, [](ProcessGroup& world) {
    constexpr std::int64_t tokens = 32;
    constexpr std::int64_t width = 8;
    constexpr std::int64_t own_hidden = 64;
    const FeedForward share = make_share(width, own_hidden, 0, world);
    const std::int64_t held = cost_of_step(share, tokens, world).extra_bytes_held;
    const std::int64_t limit = 3 * bytes_of(share) + 8 * 4 * tokens * (own_hidden + width);
    expect(held <= limit, fmt::format("forward and backward on 8 ranks held {} more bytes on this "
                                      "one, and {} are enough for its share",
                                      held, limit));
  });
}

void measure() {
  fmt::print("Forward and backward of a block of width 64, on rank 0\n");
  fmt::print(
      "ranks  hidden  tokens  weights (kB)  more at the peak (kB)  all-reduces  sent (kB)\n");
  for (const auto& sizes : {std::pair(256, 32), std::pair(256, 128), std::pair(512, 128)})
    for (const int ranks : {1, 2, 4, 8})
      on_ranks(ranks, [&](ProcessGroup& world) {
        const auto [hidden, tokens] = sizes;
        const FeedForward share = take_share(make_block(64, hidden), world);
        const Cost cost = cost_of_step(share, tokens, world);
        if (world.rank() != 0) return;
        fmt::print("{:5}{:8}{:8}{:14.1f}{:23.1f}{:13}{:11.1f}\n", ranks, hidden, tokens,
                   kilobytes(bytes_of(share)), kilobytes(cost.extra_bytes_held), cost.all_reduces,
                   kilobytes(cost.bytes_sent));
      });
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"enter", check_enter},
                     {"leave", check_leave},
                     {"share", check_share},
                     {"forward", check_forward}},
                    measure);
}
