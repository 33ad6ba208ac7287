#pragma once

#include <cstdint>
#include <vector>

#include "shardgrad/distributed/groups/signature.h"

namespace shardgrad::detail {

/// Foresees a group's next collective from those before it, since training steps repeat.
///
/// Ranks that have agreed so far foresee the same one. So if a rank hands NCCL a collective before
/// the check only when it was foreseen, NCCL is never given two that differ.
class History {
 public:
  /// Returns whether it was foreseen.
  bool add(Signature signature);

 private:
  void find_repetition();

  std::vector<Signature> past_;
  std::size_t expected_ = 0;  // the position of the one to repeat, or the end
};

}  // namespace shardgrad::detail
