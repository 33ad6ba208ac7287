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

  /// Starts a round. `gradient` is flat, with an equal part for each rank. The function that this
  /// returns waits for this rank's part of every rank's gradient, and adds those to `total`. If the
  /// round `is_first`, the sum starts from 0 instead of from `total`.
  [[nodiscard]] std::function<void()> add(const Array& gradient, const Array& total, bool is_first,
                                          const std::string& label) const;

  /// Throws the error for a backward inside a backward, which would add terms in another order.
  [[noreturn]] static void refuse_inner_backward();

  /// The trainer sets it before each step. DDP reads and clears it in the step's first round, to
  /// know that a new sum begins.
  bool begins_step = true;

 private:
  int part_of(int rank) const { return rank % shard_size_ * copies_ + rank / shard_size_; }

  int shard_size_;
  int copies_;
  dist::ProcessGroup owners_;  // the same ranks, numbered by the part that each owns
  std::function<bool()> is_expected_;
};

}  // namespace shardgrad::detail
