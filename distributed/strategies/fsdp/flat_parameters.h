#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardgrad/core/array.h"
#include "shardgrad/distributed/strategies/fsdp/fsdp.h"
#include "shardgrad/distributed/strategies/ordered_sum.h"
#include "shardgrad/distributed/strategies/replicas.h"

namespace shardgrad::detail {

/// The ranks with which this one shares a model.
struct ShardingGroups {
  dist::ProcessGroup shards;  // the ranks that divide one copy of the model among them
  std::optional<dist::ProcessGroup> copies;  // under hybrid sharding: the owners of the same shard
  std::shared_ptr<OrderedSum> ordered;       // in an exact run, which never keeps whole gradients
};

/// Parameters of one dtype, side by side in a padded buffer of which each rank keeps an equal
/// shard.
///
/// The parameters are views of that buffer, and their gradients are views of a second buffer, so
/// nothing is packed or unpacked. The views last, while the buffers' memory is allocated for each
/// use and freed after it.
///
/// ZeRO-2 never frees the whole weights, and ZeRO-1 never frees the whole gradients either. There,
/// releasing a buffer only hides it, so that reading it throws, and the shard is a part of the
/// hidden memory.
class FlatParameters {
 public:
  FlatParameters(std::string name, const std::vector<Tensor>& parameters,
                 const ShardingGroups& groups, const dist::FSDPOptions& options);

  // The weights.

  bool is_part_of_weights(const Tensor& tensor) const;
  /// Starts the all-gather of the whole weights. It sends nothing if they are still there, and the
  /// shard has not changed since they were gathered.
  void start_gather();
  void finish_gather() { gathering_.wait(); }
  void release_weights();

  // The gradients, in the order of a backward pass.

  /// Gives the whole gradient memory for backward to write to, unless all parameters are frozen.
  void open_gradients();
  bool has_unreduced_gradients() const {
    return gradients_.storage().resident() && !reduced_.defined();
  }
  /// Whether this pass has yet to reach a use of one of the parameters.
  bool awaits_gradients() const;
  /// Starts the reduce-scatter that averages the whole gradient over the ranks.
  void start_reduce();
  /// Waits for the reduce-scatter, adds this rank's part of the average to the gradient's shard,
  /// and releases the whole gradient.
  void finish_reduce();
  /// Under hybrid sharding, starts averaging the gradient's shard over the copies of the model, if
  /// it has changed since the last time. In an exact run, each copy has summed one part of the
  /// shard, and the copies gather those parts instead.
  void start_sync();
  void finish_sync() { syncing_.wait(); }
  /// Lets an optimizer on the host fetch the reduced gradients while backward goes on.
  void start_downloads();
  /// Appends whether backward reached each parameter on this rank.
  void report_usage(std::vector<bool>& reached) const;
  /// Appends to `used` the parameters that backward reached on any rank. The others lose the
  /// gradient of zeros that the reduction gave them. This buffer's votes start at index `first`,
  /// and the result is the index of the next buffer's.
  std::size_t settle_usage(UsageVote& vote, std::size_t first, std::vector<Tensor>& used);
  /// Cleans up after a backward pass that threw.
  void abandon_gradients();
  /// Makes the next gather fetch the weights anew. An optimizer is about to update the shard, and
  /// may write through a pointer, which the version counter would miss.
  void expect_update();

 private:
  struct Member {
    Tensor tensor;
    std::int64_t offset;            // in the whole buffer
    std::int64_t local_offset = 0;  // in this rank's shard
    std::int64_t local_count = 0;   // its elements in this rank's shard, which may be none
    bool reached = false;           // by this backward pass, on this rank
    bool provisional = false;       // it had no gradient before this pass reduced the buffer
  };

  static Array whole_part(const Array& whole, const Member& member);
  static Array local_part(const Array& shard, const Member& member);
  Array own_shard(const Array& whole) const;
  /// In an exact run, the part of the gradient's shard whose ordered sum this rank computes.
  Array own_total() const;
  bool is_frozen() const;
  bool has_gradients() const;

  std::string name_;
  std::shared_ptr<Communicator> group_;
  std::shared_ptr<Communicator> copies_;
  std::shared_ptr<OrderedSum> ordered_;
  bool keeps_whole_gradients_;
  std::vector<Member> members_;

  Array shard_;    // this rank's part of the weights, which the optimizer updates
  Array weights_;  // the whole weights
  std::optional<std::uint64_t> gathered_version_;  // the shard's version at the last gather
  bool update_expected_ = false;
  dist::Work gathering_;

  Array grad_shard_;  // this rank's part of the averaged gradient
  Array gradients_;   // the whole gradient, as backward writes it on this rank
  Array reduced_;     // where the running reduce-scatter delivers
  std::function<void()> wait_for_reduction_;
  bool reduced_in_this_pass_ = false;
  bool unsynced_ = false;  // the copies have yet to average grad_shard_
  dist::Work syncing_;
};

}  // namespace shardgrad::detail
