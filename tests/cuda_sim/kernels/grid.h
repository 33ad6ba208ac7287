#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <functional>

// One thread of one kernel runs at a time, so these are plain variables.
extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;
inline constexpr int warpSize = 32;

namespace shardgrad::cuda {
std::byte* dynamic_shared_memory();
}

namespace cuda_sim {

/// Calls `body` once for each thread of the grid. Throws a Violation if they break a rule.
void run_grid(dim3 grid, dim3 block, std::size_t shared_bytes, const std::function<void()>& body);

// The rest is for the running thread.

enum class WarpOperation : std::uint8_t { sync, vote, shuffle };

unsigned lane_index();
/// Waits for the lanes in `mask`. A shuffle returns the `value` of lane `source`; a vote returns
/// the lanes whose `value` is not zero.
std::uint64_t meet_warp(WarpOperation operation, unsigned mask, std::uint64_t value,
                        unsigned source);
/// Waits for the block at the barrier on `line`, and returns how many threads voted true.
int meet_block(int line, bool vote);
[[noreturn]] void trap();

}  // namespace cuda_sim
