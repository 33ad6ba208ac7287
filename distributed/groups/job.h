#pragma once

#include "shardgrad/distributed/groups/signature.h"
#include "shardgrad/distributed/transport/transport.h"

namespace shardgrad::detail {

/// A collective, with its memory on the host or on a GPU. An all-reduce and a broadcast have one
/// buffer for both.
struct Job {
  Signature signature;
  Bytes input;
  Bytes output;
  std::optional<dist::Link> link;  // to simulate
};

}  // namespace shardgrad::detail
