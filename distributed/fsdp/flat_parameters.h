#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardgrad/distributed/comm/communicator.h"
#include "shardgrad/distributed/fsdp.h"
#include "shardgrad/distributed/replicas.h"

namespace shardgrad::detail {

/// A unit's parameters, side by side in one padded buffer of which each rank keeps an equal shard.
/// The parameters are views of that buffer and their gradients of a second, so nothing is packed or
/// unpacked; the buffers' memory comes and goes beneath the views.
class FlatParameters {
 public:
  FlatParameters(std::string name, const nn::NamedTensors& parameters,
                 std::shared_ptr<Communicator> group, const dist::MixedPrecision& precision);

  const std::string& name() const { return name_; }
  bool is_part_of_weights(const Tensor& tensor) const;

  /// Does nothing if the weights are there and the shard has not changed since.
  void start_gather();
  void finish_gather() { gathering_.wait(); }
  void release_weights();

  /// Gives backward somewhere to write, unless everything is frozen.
  void open_gradients();
  /// Averages what backward wrote, and adds this rank's part to the gradient's shard.
  void start_reduce();
  /// Also frees the whole gradient.
  void finish_reduce();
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

  std::string name_;
  std::shared_ptr<Communicator> group_;
  std::vector<Member> members_;

  Array shard_;
  Array weights_;
  std::uint64_t gathered_version_ = 0;
  dist::Work gathering_;

  Array grad_shard_;
  Array gradients_;
  Array reduced_;  // where the running reduce-scatter delivers
  dist::Work reducing_;
};

}  // namespace shardgrad::detail
