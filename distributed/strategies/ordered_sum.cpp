#include "shardgrad/distributed/strategies/ordered_sum.h"

#include "shardgrad/autograd/engine.h"
#include "shardgrad/distributed/groups/communicator.h"
#include "shardgrad/kernels/launch.h"

namespace shardgrad::detail {

OrderedSum::OrderedSum(const dist::ProcessGroup& group, int shard_size,
                       std::function<bool()> is_expected)
    : shard_size_(shard_size),
      copies_(group.size() / shard_size),
      owners_(shard_size == 1 || copies_ <= 1 ? group : group.split(0, part_of(group.rank()))),
      is_expected_(std::move(is_expected)) {}

std::function<void()> OrderedSum::add(const Array& gradient, const Array& total, bool is_first,
                                      const std::string& label) const {
  check(is_expected_(),
        "--exact: only compute_gradients, or a Trainer, may run backward through the model; to "
        "train another model through it, freeze it for that step");
  if (is_inner_backward()) refuse_inner_backward();

  // An all-to-all only moves the terms. A reduce-scatter would add them, in an order of its own.
  Array terms = gradient;
  dist::Work arriving;
  if (owners_.size() > 1) {
    terms = Array(gradient.shape(), gradient.dtype(), gradient.device());
    terms.storage().classify(MemoryKind::gathered);
    arriving = Communicator::of(owners_)->all_to_all(terms, gradient, label);
  }
  return [=, this]() mutable {
    arriving.wait();
    const TraceScope span("ordered sum", "hook");
    // A rank without a microbatch sends zeros. Adding a zero changes no bit of a sum unless the sum
    // is -0, and a sum that starts at +0 never is.
    for (int rank = 0; rank < owners_.size(); ++rank) {
      const Array term = terms.narrow(0, part_of(rank) * total.numel(), total.numel());
      const kernels::Operand so_far =
          is_first && rank == 0 ? kernels::Operand(Scalar(0)) : kernels::Operand(total);
      kernels::map(kernels::functor::Add{}, {so_far, term}, total);
    }
  };
}

void OrderedSum::refuse_inner_backward() {
  fail(
      "--exact: a backward inside the backward would add gradients in an order that depends on the "
      "layout; recompute with sg::checkpoint instead");
}

}  // namespace shardgrad::detail
