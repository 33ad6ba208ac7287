#pragma once

#include <vector>

#include "shardgrad/distributed/strategies/fsdp/fsdp.h"

namespace shardgrad::detail {

/// A module that becomes an FSDP unit, and the parameters that it owns.
struct UnitPlan {
  nn::Module* module;
  /// The parameters, in sets that can share a flat buffer.
  std::vector<std::vector<Tensor>> buffers;
};

/// Returns the root unit, which may be empty, and then the other units that own a parameter. A
/// parameter belongs to the innermost unit that contains all the modules that hold it.
std::vector<UnitPlan> partition_into_units(nn::Module& model, const dist::WrapPolicy& policy);

}  // namespace shardgrad::detail
