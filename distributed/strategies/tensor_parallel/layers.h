#pragma once

#include "shardgrad/autograd/split_layer.h"
#include "shardgrad/distributed/groups/process_group.h"

// What a rank computes with its part of a weight, as in Megatron-LM.
namespace shardgrad::detail {

std::shared_ptr<const SplitLayer> column_parallel(const dist::ProcessGroup& group);
std::shared_ptr<const SplitLayer> row_parallel(const dist::ProcessGroup& group);
std::shared_ptr<const SplitLayer> vocabulary_parallel(const dist::ProcessGroup& group,
                                                      std::int64_t tokens);

}  // namespace shardgrad::detail
