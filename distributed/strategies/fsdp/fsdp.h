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

/// Says whether a module becomes a unit: its parameters are gathered for its forward and its
/// backward, and discarded in between. What is in no other unit belongs to the model's own.
using WrapPolicy = std::function<bool(const nn::Module&)>;

template <class T>
WrapPolicy wrap_by_type() {
  return [](const nn::Module& module) { return dynamic_cast<const T*>(&module) != nullptr; };
}

/// From the innermost modules outwards, each that has at least this many parameters outside the
/// units within it.
WrapPolicy wrap_by_size(std::int64_t min_parameters);

/// What is divided among the ranks. Each stage adds to the one before.
enum class ShardingStrategy : std::uint8_t {
  zero1,  ///< the optimizer's state
  zero2,  ///< and the gradients
  full,   ///< and the weights
};

/// Each is by default the dtype that the tensors have. Shards and optimizer state keep that one.
struct MixedPrecision {
  /// Of gathered parameters. A 16-bit type also turns autocast on for the model's forward.
  std::optional<DType> param_dtype;
  /// In which whole gradients are written and travel.
  std::optional<DType> reduce_dtype;
  /// Floating-point buffers are converted to it.
  std::optional<DType> buffer_dtype;
};

struct FSDPOptions {
  /// By default, the members of the outermost `ModuleList`s and `Sequential`s.
  WrapPolicy auto_wrap_policy;
  MixedPrecision mixed_precision;
  /// False keeps units gathered from forward to backward: a third less traffic, for their memory.
  bool reshard_after_forward = true;
  /// How many units are gathered ahead of the one that is computing.
  int prefetch = 1;
  ShardingStrategy sharding_strategy = ShardingStrategy::full;
  /// Hybrid sharding: each run of this many ranks shards one copy of the model, and the copies
  /// average their gradients. By default all ranks shard one copy.
  int shard_size = 0;
};

}  // namespace dist

namespace detail {
class OrderedSum;
/// With `ordered`, every backward is added to that sum, and nothing is averaged.
void attach_fsdp(const std::shared_ptr<nn::Module>& model, const dist::ProcessGroup& group,
                 const dist::FSDPOptions& options, std::shared_ptr<OrderedSum> ordered = {});
}  // namespace detail

namespace dist {

/// Each of N ranks owns 1/N of the weights, the gradients and the optimizer's state. Parameters
/// keep their names and shapes; `local()` and `grad()` give this rank's slice, and `state_dict()`
/// gathers. Reading one outside its unit's forward throws. All ranks run the same units in order.
/// Parameters that are frozen before wrapping get no gradient memory and are never reduced.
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
