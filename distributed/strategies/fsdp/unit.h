#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardgrad/distributed/strategies/fsdp/flat_parameters.h"

namespace shardgrad::detail {

/// Where a unit is in a step. The table at the top of fsdp.cpp shows the transitions.
enum class UnitState : std::uint8_t {
  sharded,     // the rank has only its shard of the weights
  prefetched,  // the whole weights are here or on their way, and stay while the unit is expected
  forward,     // its forward is running
  kept,        // still gathered after forward, for backward
  backward,    // its backward is running
};

/// A module whose parameters are gathered, released and reduced together.
struct Unit {
  std::string name;
  std::vector<FlatParameters> buffers;
  UnitState state = UnitState::sharded;

  void for_buffers(void (FlatParameters::*action)()) {
    for (FlatParameters& buffer : buffers) (buffer.*action)();
  }
};

}  // namespace shardgrad::detail
