#pragma once

#include <string>
#include <utility>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"
#include "shardgrad/nn/module.h"

namespace shardgrad::dist {

enum class TensorSplit : std::uint8_t {
  /// A `Linear`, by output features. Each rank gets its part of the result.
  columns,
  /// A `Linear`, by input features. The ranks' results are summed.
  rows,
  /// A `MultiheadAttention`.
  heads,
  /// An `Embedding`, or the `Linear` that makes logits, for any number of tokens.
  /// `linear_cross_entropy` never gathers the logits; `linear` does.
  vocabulary,
};

/// Paths of modules, where `*` stands for any one name, and how to split each.
using TensorPlan = std::vector<std::pair<std::string, TensorSplit>>;

/// Divides the layers that the plan names among the group, whose ranks then all run the model on
/// the same batch. Their parameters take the shape of this rank's part; `full_tensor()` and state
/// dicts see the whole. Ops follow the split from there (autograd/split.h), and give the result of
/// one rank or throw. Call it before `Pipeline`, `DDP` and `FSDP`, and before any optimizer.
void parallelize(nn::Module& model, const ProcessGroup& group, const TensorPlan& plan);

}  // namespace shardgrad::dist
