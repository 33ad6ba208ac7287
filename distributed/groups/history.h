#pragma once

#include <cstdint>
#include <vector>

#include "shardgrad/distributed/groups/signature.h"

namespace shardgrad::detail {

/// Foresees a group's next collective from those before it, since training steps repeat.
///
/// Ranks that have agreed so far all foresee the same collective. A rank may give NCCL a collective
/// before the ranks have compared signatures, but only a foreseen one. So NCCL never gets different
/// collectives from different ranks.
class History {
 public:
  /// Records the group's next collective, and returns whether it was the one foreseen.
  bool add(Signature signature);

 private:
  void find_repetition();

  std::vector<Signature> past_;
  std::size_t expected_ = 0;  // the index in past_ of the foreseen collective; the end if none is
};

}  // namespace shardgrad::detail
