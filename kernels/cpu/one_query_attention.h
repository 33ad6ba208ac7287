#pragma once

#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels::cpu {

/// The forward of attention with one query for each head, and no mask of any kind or dropout.
void attend_with_one_query(const AttentionProblem& problem);

}  // namespace shardgrad::kernels::cpu
