#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardgrad/distributed/groups/communicator.h"
#include "shardgrad/distributed/strategies/fsdp/fsdp.h"
#include "shardgrad/distributed/strategies/replicas.h"

namespace shardgrad::detail {

struct ShardingGroups {
  std::shared_ptr<Communicator> shards;
  std::shared_ptr<Communicator> copies;  // under hybrid sharding: the owners of the same shard
};

/// A unit's parameters, side by side in one padded buffer of which each rank keeps an equal shard.
/// The parameters are views of that buffer and their gradients of a second, so nothing is packed or
/// unpacked; the buffers' memory comes and goes beneath the views. ZeRO-2 and ZeRO-1 only hide
/// the weights, or both, and then the shard is a part of the hidden buffer.
class FlatParameters {
 public:
  FlatParameters(std::string name, const nn::NamedTensors& parameters, ShardingGroups groups,
                 const dist::FSDPOptions& options);

  const std::string& name() const { return name_; }
  bool is_part_of_weights(const Tensor& tensor) const;

  /// Does nothing if the weights are there and the shard has not changed since.
  void start_gather();
  void finish_gather() { gathering_.wait(); }
  void release_weights();

  /// Gives backward somewhere to write, unless everything is frozen.
  void open_gradients();
  bool has_unreduced_gradients() const {
    return !members_.empty() && gradients_.storage().resident() && !reduced_.defined();
  }
  /// Averages what backward wrote, and adds this rank's part to the gradient's shard.
  void start_reduce();
  /// Also lets go of the whole gradient.
  void finish_reduce();
  /// Under hybrid sharding, averages over the copies what the shard has received since last time.
  void start_sync();
  void finish_sync() { syncing_.wait(); }
  /// Drops what an abandoned backward pass left.
  void discard_gradients();

  /// Appends whether this rank has a reason to keep each parameter's gradient.
  void report_usage(std::vector<bool>& used) const;
  /// Drops the gradients that no rank has a reason to keep, and returns the next unit's `first`.
  std::size_t settle_usage(UsageVote& vote, std::size_t first);

 private:
  struct Member {
    Tensor tensor;
    std::int64_t offset;  // in the whole buffer
    std::int64_t local_offset = 0;
    std::int64_t local_count = 0;
    bool unproven = false;  // it has a gradient only because its unit was reduced
  };

  static Array whole_part(const Array& whole, const Member& member);
  Array own_shard(const Array& whole) const;
  void make_buffers(std::int64_t elements, const dist::FSDPOptions& options);

  std::string name_;
  std::shared_ptr<Communicator> group_;
  std::shared_ptr<Communicator> copies_;
  std::vector<Member> members_;

  std::int64_t shard_size_ = 0;
  Array shard_;
  Array weights_;
  std::optional<std::uint64_t> gathered_version_;
  dist::Work gathering_;

  Array grad_shard_;
  Array gradients_;
  Array reduced_;  // where the running reduce-scatter delivers
  dist::Work reducing_;
  bool unsynced_ = false;
  dist::Work syncing_;
};

}  // namespace shardgrad::detail
