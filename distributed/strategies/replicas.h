#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"
#include "shardgrad/nn/module.h"

// What the strategies have in common.
namespace shardgrad::detail {

/// In a flat buffer, each parameter starts at a multiple of this many elements. That aligns even a
/// 16-bit type to 16 bytes.
inline constexpr std::int64_t flat_alignment = 8;

/// Returns `tensors` without those that belong to another pipeline stage.
nn::NamedTensors held_here(nn::NamedTensors tensors);

/// Checks that all ranks built the same model and that it is not wrapped yet, and gives everyone
/// rank 0's values. Parameters that exist on no rank yet are left deferred.
void make_replicas_equal(const char* wrapper, const nn::Module& model,
                         const dist::ProcessGroup& group);

/// Lets modules such as BatchNorm take their statistics over the ranks of `group`, and no others.
void connect_cross_sample_modules(nn::Module& model, const dist::ProcessGroup& group);

/// Notes that the group's ranks hold the same part of the parameter, so that an optimizer can share
/// out its work among them.
void note_copies(const Tensor& parameter, const dist::ProcessGroup& group);

/// What DDP and FSDP both do first: `make_replicas_equal`, and connecting BatchNorm to the group.
/// From now on, each forward throws if the model has gained a parameter since it was wrapped. The
/// function that this returns makes the same check. Backward calls it, because a program may call
/// the model's parts and never the model itself.
std::function<void()> prepare_for_averaging(const char* wrapper,
                                            const std::shared_ptr<nn::Module>& model,
                                            const dist::ProcessGroup& group);

/// Throws if a parameter that would be trained is not `known` to the wrapper.
void refuse_new_parameters(const char* wrapper, const nn::Module& model,
                           const std::function<bool(const Tensor&)>& known);

/// Learns which parameters got a gradient on any rank. The constructor starts an all-reduce.
class UsageVote {
 public:
  UsageVote(const dist::ProcessGroup& group, std::vector<bool> used_here);

  /// Waits for the other ranks only if this one did not use the parameter.
  bool used_anywhere(std::size_t parameter);

 private:
  std::vector<bool> used_;
  Tensor votes_;
  dist::Work counting_;
};

/// Runs a callback at the end of a backward pass. Callers ask `armed` first, so that it runs once.
class OncePerBackward {
 public:
  /// True from `arm` until the pass has ended, or has thrown.
  bool armed() const { return !token_.expired(); }
  /// If the pass throws, `clean_up` runs instead, while the exception is on its way.
  void arm(std::function<void()> at_end, std::function<void()> clean_up);

 private:
  struct Token;
  std::weak_ptr<Token> token_;
};

}  // namespace shardgrad::detail
