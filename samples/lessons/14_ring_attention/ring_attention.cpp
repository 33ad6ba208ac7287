// The handout is docs/course/14_ring_attention.md, and ring_attention.h says what each function
// must do.

#include "ring_attention.h"

#include <algorithm>
#include <limits>

// BEGIN HELPERS
namespace {

/// The rank whose keys and values this one holds in that step.
int owner_in(int step, const ProcessGroup& world) {
  return (world.rank() + world.size() - step) % world.size();
}

/// Passes a tensor to the next rank, while one with that many `rows` comes from the rank before.
class Exchange {
 public:
  Exchange(const Tensor& outgoing, std::int64_t rows, const ProcessGroup& world)
      : incoming_(sg::empty({rows, outgoing.size(1)})),
        sending_(start_send(outgoing, (world.rank() + 1) % world.size(), world)),
        receiving_(start_recv(incoming_, owner_in(1, world), world)) {}

  Tensor finish() const {
    sending_.wait();
    receiving_.wait();
    return incoming_;
  }

 private:
  Tensor incoming_;
  Transfer sending_;
  Transfer receiving_;
};

/// Calls `visit` on the block of each step, while the keys and values of the next are on their way.
void go_round(const Shard& own, const Layout& layout, bool causal, const ProcessGroup& world,
              const std::function<void(int step, const Block&)>& visit) {
  const std::int64_t features = own.k.size(1);
  Tensor parcel = sg::cat({own.k, own.v}, 1);
  for (int step = 0; step < world.size(); ++step) {
    const Block block{.q = own.q,
                      .k = parcel.slice(1, 0, features),
                      .v = parcel.slice(1, features),
                      .query_positions = layout[world.rank()],
                      .key_positions = layout[owner_in(step, world)],
                      .causal = causal};
    if (step + 1 == world.size()) return visit(step, block);
    const Exchange exchange(parcel, std::ssize(layout[owner_in(step + 1, world)]), world);
    visit(step, block);
    parcel = exchange.finish();
  }
}

}  // namespace
// END HELPERS

Partial merge(const Partial& a, const Partial& b) {
  // BEGIN SOLUTION
  // A finite peak gives a query that has seen no key weights of 0, and not NaN.
  const Tensor peak = sg::maximum(sg::maximum(a.lse, b.lse), std::numeric_limits<float>::lowest());
  const Tensor a_weight = sg::exp(a.lse - peak);
  const Tensor b_weight = sg::exp(b.lse - peak);
  const Tensor sum = a_weight + b_weight;
  return {.out = (a.out * a_weight + b.out * b_weight) / sg::where(sum == 0, 1, sum),
          .lse = peak + sg::log(sum)};
  // END SOLUTION
}

Layout zigzag(std::int64_t length, int ranks) {
  // BEGIN SOLUTION
  const int stretches = 2 * ranks;
  Layout layout(ranks);
  for (std::int64_t position = 0; position < length; ++position) {
    const std::int64_t stretch = position * stretches / length;
    layout[std::min(stretch, stretches - 1 - stretch)].push_back(position);
  }
  return layout;
  // END SOLUTION
}

Partial ring_forward(const Shard& own, const Layout& layout, bool causal,
                     const ProcessGroup& world) {
  // BEGIN SOLUTION
  Partial result;
  go_round(own, layout, causal, world, [&](int step, const Block& block) {
    result = step == 0 ? attend(block) : merge(result, attend(block));
  });
  return result;
  // END SOLUTION
}

Gradients ring_backward(const Shard& own, const Partial& saved, const Tensor& grad,
                        const Layout& layout, bool causal, const ProcessGroup& world) {
  // BEGIN SOLUTION
  const std::int64_t features = own.k.size(1);
  const Tensor q_grad = sg::zeros_like(own.q);
  Tensor parcel_grad = sg::zeros({own.k.size(0), features + own.v.size(1)});
  go_round(own, layout, causal, world, [&](int step, const Block& block) {
    const Gradients terms = attend_backward(block, saved, grad);
    q_grad += terms.q;
    parcel_grad += sg::cat({terms.k, terms.v}, 1);
    // The gradients follow their keys and values, and the last step brings them home.
    const std::int64_t rows = std::ssize(layout[owner_in(step + 1, world)]);
    if (world.size() > 1) parcel_grad = Exchange(parcel_grad, rows, world).finish();
  });
  return {.q = q_grad, .k = parcel_grad.slice(1, 0, features), .v = parcel_grad.slice(1, features)};
  // END SOLUTION
}
