#pragma once

#include <functional>
#include <string>

#include "shardgrad/core/array.h"
#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::detail {

/// How every strategy reduces gradients in an exact run. In each round, rank r has the gradient of
/// the round's microbatch r. Each rank owns one part of the total, receives that part of every
/// gradient, and adds them one by one. So every element is ((0 + g0) + g1) + ..., in the order of
/// the microbatches, however many ranks there are.
class OrderedSum {
 public:
  /// Each run of `shard_size` ranks holds the shards of one copy of the model. The part that a rank
  /// owns lies within its shard, and the copies divide that shard among them in their order.
  /// `is_expected` says whether the trainer has started the backward pass that is running.
  OrderedSum(const dist::ProcessGroup& group, int shard_size, std::function<bool()> is_expected);

  /// Starts a round, on a flat `gradient` that the ranks divide. Once the result has been called,
  /// this rank's part of the ranks' gradients has been added to `total`, or to 0 if it `is_first`.
  [[nodiscard]] std::function<void()> add(const Array& gradient, const Array& total, bool is_first,
                                          const std::string& label) const;

  /// Throws, for a gradient that a second pass adds to: its terms would be in another order.
  [[noreturn]] static void refuse_inner_backward();

  /// The trainer sets it, and a strategy that must know clears it in the step's first round.
  bool begins_step = true;

 private:
  int part_of(int rank) const { return rank % shard_size_ * copies_ + rank / shard_size_; }

  int shard_size_;
  int copies_;
  dist::ProcessGroup owners_;  // in the order of their parts
  std::function<bool()> is_expected_;
};

}  // namespace shardgrad::detail
