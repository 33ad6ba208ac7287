#pragma once

#include <cstdint>
#include <map>

#include "shardgrad/autograd/serialize.h"

// What a checkpoint keeps of a rank's random numbers.
namespace shardgrad::detail {

/// The type of `LoopHistory::passes`.
using LoopCounts = std::map<std::uint64_t, std::int64_t>;

StateDict random_state(int rank);
/// A rank that the saving job did not have takes rank 0's counters. Its random numbers still differ
/// from rank 0's.
void load_random_counters(const StateDict& state, int rank);
/// A pipeline stage that draws nothing counts no loops, so every rank needs what any has counted.
/// This reads one rank's share of the saved counts, for `merge_loops`.
LoopCounts read_loops(const StateDict& state, int rank, int ranks);
void merge_loops(LoopCounts& all, const LoopCounts& some);

}  // namespace shardgrad::detail
