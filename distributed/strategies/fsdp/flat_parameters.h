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

struct ShardingGroups {
  dist::ProcessGroup shards;
  std::optional<dist::ProcessGroup> copies;  // under hybrid sharding: the owners of the same shard
  std::shared_ptr<OrderedSum> ordered;       // in an exact run, which never keeps whole gradients
};

/// Parameters of one dtype, side by side in a padded buffer of which each rank keeps an equal
/// shard. The parameters are views of that buffer and their gradients of a second, so nothing is
/// packed or unpacked; the buffers' memory comes and goes beneath the views. ZeRO-2 and ZeRO-1 only
/// hide the weights, or both, and then the shard is a part of the hidden buffer.
class FlatParameters {
 public:
  FlatParameters(std::string name, const std::vector<Tensor>& parameters,
                 const ShardingGroups& groups, const dist::FSDPOptions& options);

  // The weights.

  bool is_part_of_weights(const Tensor& tensor) const;
  /// Sends nothing if the whole weights are still there and the shard has not changed since.
  void start_gather();
  void finish_gather() { gathering_.wait(); }
  void release_weights();

  // The gradients, in the order of a backward pass.

  /// Gives backward somewhere to write, unless everything is frozen.
  void open_gradients();
  bool has_unreduced_gradients() const {
    return gradients_.storage().resident() && !reduced_.defined();
  }
  /// Whether this pass has yet to reach a use of one of the parameters.
  bool awaits_gradients() const;
  /// Averages what backward wrote, and adds this rank's part to the gradient's shard.
  void start_reduce();
  /// Also lets go of the whole gradient.
  void finish_reduce();
  /// Under hybrid sharding, averages over the copies what the shard has received since last time.
  /// In an exact run each copy has summed a part of the shard, and they exchange those.
  void start_sync();
  void finish_sync() { syncing_.wait(); }
  /// Lets an optimizer on the host fetch the reduced gradients while backward goes on.
  void start_downloads();
  /// Appends whether backward reached each parameter on this rank.
  void report_usage(std::vector<bool>& reached) const;
  /// Appends to `used` the parameters that backward reached on any rank, and takes back the zero
  /// gradients of the others. Returns where the next buffer's votes begin.
  std::size_t settle_usage(UsageVote& vote, std::size_t first, std::vector<Tensor>& used);
  /// After a backward pass that threw.
  void abandon_gradients();
  /// An optimizer may now write to the shard through a pointer, which no version counter sees.
  void expect_update();

 private:
  struct Member {
    Tensor tensor;
    std::int64_t offset;  // in the whole buffer
    std::int64_t local_offset = 0;
    std::int64_t local_count = 0;
    bool reached = false;      // by this backward pass, on this rank
    bool provisional = false;  // it had no gradient before this pass reduced the buffer
  };

  static Array whole_part(const Array& whole, const Member& member);
  static Array local_part(const Array& shard, const Member& member);
  Array own_shard(const Array& whole) const;
  Array own_total() const;
  bool is_frozen() const;
  bool has_gradients() const;

  std::string name_;
  std::shared_ptr<Communicator> group_;
  std::shared_ptr<Communicator> copies_;
  std::shared_ptr<OrderedSum> ordered_;
  bool keeps_whole_gradients_;
  std::vector<Member> members_;

  Array shard_;
  Array weights_;
  std::optional<std::uint64_t> gathered_version_;  // of the shard
  bool update_expected_ = false;
  dist::Work gathering_;

  Array grad_shard_;
  Array gradients_;
  Array reduced_;  // where the running reduce-scatter delivers
  std::function<void()> wait_for_reduction_;
  bool reduced_in_this_pass_ = false;
  bool unsynced_ = false;
  dist::Work syncing_;
};

}  // namespace shardgrad::detail
