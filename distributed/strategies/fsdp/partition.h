#pragma once

#include <vector>

#include "shardgrad/distributed/strategies/fsdp/fsdp.h"

namespace shardgrad::detail {

struct UnitPlan {
  nn::Module* module;
  /// The parameters, in sets that can share a flat buffer.
  std::vector<std::vector<Tensor>> buffers;
};

/// The model's own unit, which may be empty, and then the others that own a parameter. A parameter
/// belongs to the innermost unit around all the modules that hold it.
std::vector<UnitPlan> partition_into_units(nn::Module& model, const dist::WrapPolicy& policy);

}  // namespace shardgrad::detail
