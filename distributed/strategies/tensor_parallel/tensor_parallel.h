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

/// Where a model's activations come to be split by position. From there on ops follow the split,
/// and give the result of one rank or throw. Such a tensor shows its whole length in `size()`.
struct SequencePlan {
  /// Paths of the modules whose outputs are split, such as the embedding.
  std::vector<std::string> after;
  /// The dimension of the positions, counted from the end.
  std::int64_t dim = -2;
};

/// Sequence parallelism: between the layers that `parallelize` has split over this group, each rank
/// holds only its share of the positions. Call it right after `parallelize`.
void split_sequence(nn::Module& model, const ProcessGroup& group, const SequencePlan& plan);

/// Context parallelism: the group's ranks all run the model on the same batch, and each computes
/// its share of the positions. Call it after `parallelize`, and before `split_sequence`,
/// `Pipeline`, `DDP` and `FSDP`. Give those wrappers a group that includes these ranks, and they
/// sum the ranks' gradients too; otherwise backward does so for each parameter.
void split_context(nn::Module& model, const ProcessGroup& group, const SequencePlan& plan);

/// The same for one tensor that all ranks of the group have whole, such as a pipeline stage's
/// input.
Tensor split_sequence(const Tensor& x, const ProcessGroup& group, std::int64_t dim = -2);
Tensor split_context(const Tensor& x, const ProcessGroup& group, std::int64_t dim = -2);

}  // namespace shardgrad::dist
