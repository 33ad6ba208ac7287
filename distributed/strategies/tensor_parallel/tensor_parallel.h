#pragma once

#include <string>
#include <utility>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"
#include "shardgrad/nn/module.h"

namespace shardgrad::dist {

/// How `parallelize` divides a layer among the ranks.
enum class TensorSplit : std::uint8_t {
  /// A `Linear`, by output features. Each rank gets its part of the result.
  columns,
  /// A `Linear`, by input features. The ranks' results are summed.
  rows,
  /// A `MultiheadAttention`, by heads. The number of ranks must divide the number of heads.
  heads,
  /// An `Embedding`, or the `Linear` that makes logits, for any number of tokens.
  /// `linear_cross_entropy` never gathers the logits; `linear` does.
  vocabulary,
};

/// Paths of modules, where `*` stands for any one name, and how to split each.
using TensorPlan = std::vector<std::pair<std::string, TensorSplit>>;

/// Tensor parallelism: divides the layers that the plan names among the group, whose ranks then all
/// run the model on the same batch. Those layers' parameters take the shape of this rank's part;
/// `full_tensor()` and state dicts see the whole. Each later op follows the split
/// (autograd/split.h): it gives the result that a single rank would get, or throws. Call it before
/// `Pipeline`, `DDP` and `FSDP`, and before any optimizer.
void parallelize(nn::Module& model, const ProcessGroup& group, const TensorPlan& plan);

/// Where a model's activations begin to be split by position. Each later op follows the split: it
/// gives the result that a single rank would get, or throws. Such a tensor shows its whole length
/// in `size()`.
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

/// Splits the positions of one tensor that all ranks of the group have whole, such as a pipeline
/// stage's input, for sequence parallelism.
Tensor split_sequence(const Tensor& x, const ProcessGroup& group, std::int64_t dim = -2);
/// Splits the positions of one such tensor for context parallelism.
Tensor split_context(const Tensor& x, const ProcessGroup& group, std::int64_t dim = -2);

}  // namespace shardgrad::dist
