#pragma once

#include "shardgrad/distributed/groups/signature.h"
#include "shardgrad/distributed/transport/transport.h"

namespace shardgrad::detail {

/// A stretch of a buffer, in bytes.
struct Extent {
  std::int64_t first = 0;
  std::int64_t size = 0;

  Bytes in(Bytes buffer) const { return buffer.subspan(first, size); }
};

/// What a rank sends to one peer from its input, and where that peer's bytes go in its output.
struct Route {
  Extent sent;
  Extent received;
};

/// A collective, with its memory on the host or on a GPU. An all-reduce and a broadcast have one
/// buffer for both.
struct Job {
  Signature signature;
  Bytes input;
  Bytes output;
  std::optional<dist::Link> link;  // to simulate
  /// One for each rank, in an all-to-all and in a gather of unequal lengths.
  std::vector<Route> routes;
};

}  // namespace shardgrad::detail
