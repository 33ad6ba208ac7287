#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"
#include "shardgrad/nn/module.h"

// What the strategies have in common.
namespace shardgrad::detail {

/// Where a parameter starts in a flat buffer is a multiple of this: 16 bytes of a 16-bit type.
inline constexpr std::int64_t flat_alignment = 8;

/// Without those that belong to another pipeline stage.
nn::NamedTensors held_here(nn::NamedTensors tensors);

/// Checks that all ranks built the same model and that it is not wrapped yet, and gives everyone
/// rank 0's values. Parameters that exist on no rank yet are left deferred.
void make_replicas_equal(const char* wrapper, const nn::Module& model,
                         const dist::ProcessGroup& group);

/// Learns which parameters got a gradient on any rank.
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

/// Runs something at the end of a backward pass, once however often it is asked to.
class OncePerBackward {
 public:
  /// False again once the pass has ended, or has thrown.
  bool armed() const { return !token_.expired(); }
  void arm(std::function<void()> at_end);

 private:
  std::weak_ptr<void> token_;
};

}  // namespace shardgrad::detail
