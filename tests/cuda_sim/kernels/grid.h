#pragma once

// The course's CUDA lesson builds the grid, the fibers and the intrinsics on machines without a
// toolkit. So they use nothing else of the simulator, and of CUDA only uint3 and dim3.

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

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

/// Calls `body` once for each thread of the grid, in an order that the random numbers from `draw`
/// choose. `shared` is each block's dynamic shared memory. Returns the rule that the threads broke,
/// or "" if they broke none.
[[nodiscard]] std::string run_grid(dim3 grid, dim3 block, std::span<std::byte> shared,
                                   std::uint64_t (*draw)(), const std::function<void()>& body);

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
