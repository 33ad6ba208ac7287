#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "shardgrad/distributed/groups/process_group.h"
#include "shardgrad/distributed/strategies/parallel.h"

namespace shardgrad {
namespace dist {

/// Says whether a module becomes a unit, whose parameters are gathered together for its forward and
/// its backward, and discarded in between. The remaining parameters form the root unit, which is
/// the model itself.
using WrapPolicy = std::function<bool(const nn::Module&)>;

/// Makes a unit of every module that is a `T`, or is derived from it.
template <class T>
WrapPolicy wrap_by_type() {
  return [](const nn::Module& module) { return dynamic_cast<const T*>(&module) != nullptr; };
}

/// Makes a unit of every module that has at least `min_parameters` elements of parameters, not
/// counting those of the units inside it.
WrapPolicy wrap_by_size(std::int64_t min_parameters);

/// What is divided among the ranks. Each stage adds to the one before.
enum class ShardingStrategy : std::uint8_t {
  zero1,  ///< the optimizer's state
  zero2,  ///< and the gradients
  full,   ///< and the weights
};

/// The dtypes in which FSDP computes and communicates. One that is not set stays the tensors' own,
/// which the shards and the optimizer's state always keep.
struct MixedPrecision {
  /// The dtype of gathered parameters. A 16-bit type also turns autocast on for the model's
  /// forward.
  std::optional<DType> param_dtype;
  /// The dtype in which backward writes whole gradients, and in which they are sent.
  std::optional<DType> reduce_dtype;
  /// Floating-point buffers are converted to it.
  std::optional<DType> buffer_dtype;
};

/// What `FSDP` shards, and how it trades memory for traffic.
struct FSDPOptions {
  /// Chooses the units. By default they are the members of the outermost `ModuleList` and
  /// `Sequential` modules.
  WrapPolicy auto_wrap_policy;
  /// By default, no dtype changes.
  MixedPrecision mixed_precision;
  /// False keeps units gathered from forward to backward. That saves a third of the traffic, and
  /// costs the memory of the whole weights.
  bool reshard_after_forward = true;
  /// How many units are gathered ahead of the one that is computing.
  int prefetch = 1;
  /// ZeRO-1, ZeRO-2, or full sharding, which is ZeRO-3.
  ShardingStrategy sharding_strategy = ShardingStrategy::full;
  /// Hybrid sharding: each run of this many ranks shards one copy of the model, and the copies
  /// average their gradients. By default all ranks shard one copy.
  int shard_size = 0;
};

}  // namespace dist

namespace detail {
class OrderedSum;
/// Installs FSDP's hooks on the model. In an exact run, each backward adds its gradients to the
/// `ordered` sum, and nothing is averaged.
void attach_fsdp(const std::shared_ptr<nn::Module>& model, const dist::ProcessGroup& group,
                 const dist::FSDPOptions& options, std::shared_ptr<OrderedSum> ordered = {});
}  // namespace detail

namespace dist {

/// Fully sharded data parallelism: each of N ranks owns 1/N of the weights, the gradients and the
/// optimizer's state.
///
/// Parameters keep their names and shapes; `local()` and `grad()` give this rank's slice, and
/// `state_dict()` gathers. Reading a parameter outside its unit's forward throws. All ranks must
/// run the same units in the same order. Parameters that are frozen before wrapping get no gradient
/// memory and are never reduced.
template <class T>
class FSDP : public Parallel<T> {
 public:
  FSDP(nn::Handle<T> model, const ProcessGroup& group, const FSDPOptions& options = {})
      : Parallel<T>(std::move(model)) {
    detail::attach_fsdp(this->shared(), group, options);
  }
};

template <class T>
FSDP(std::unique_ptr<T>, const ProcessGroup&, const FSDPOptions& = {}) -> FSDP<T>;

}  // namespace dist
}  // namespace shardgrad
