#pragma once

namespace shardgrad::detail {

struct RankIdentity {
  int rank = 0;
  int world_size = 1;
};

/// A rank can be a thread, so its identity, like all of the library's modes, is thread-local.
inline RankIdentity& this_rank() {
  thread_local RankIdentity identity;
  return identity;
}

}  // namespace shardgrad::detail
