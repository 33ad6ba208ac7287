#pragma once

#include <cstdint>
#include <string>

// What tests can ask of the simulator. It also reads these environment variables:
//
//   CUDA_SIM_DEVICES       how many devices there are, 0 to 8 (default 2)
//   CUDA_SIM_FIRST_DEVICE  which card device 0 is, among those of all processes (default 0)
//   CUDA_SIM_MEMORY        each one's capacity in bytes, or with K, M or G (default 4G)
//   CUDA_SIM_SEED          the first seed (default 0)
//   CUDA_SIM_CAPABILITY    90 for an H100 (the default), or 75 for a T4
//   CUDA_SIM_NO_EPILOGUES  1 makes cuBLASLt find no algorithm for any epilogue
//   CUDA_SIM_NO_PKEYS      1 hides device memory with mprotect even where the CPU has faster means

namespace cuda_sim {

/// What all threads have asked for. Work counts when it is enqueued.
struct Counters {
  std::int64_t kernel_launches = 0;
  std::int64_t matmuls = 0;
  std::int64_t heuristic_queries = 0;
  /// Collectives, sends and receives, once for each rank.
  std::int64_t nccl_calls = 0;
  /// Calls that make a host thread wait for a device, whether or not it had work left.
  std::int64_t host_synchronizations = 0;
  std::int64_t allocations = 0;
  std::int64_t memsets = 0;
  std::int64_t copies = 0;
  std::int64_t bytes_to_device = 0;
  std::int64_t bytes_to_host = 0;
  std::int64_t bytes_on_device = 0;
  /// A bit for each device that was made current, which on a real one creates a context.
  unsigned opened_devices = 0;
};

Counters counters();
void reset_counters();

/// Seeds 0 to `schedule_count - 1` cover every kind of schedule.
inline constexpr int schedule_count = 4;

/// Chooses the order of blocks, warps and lanes, and when streams run. By the seed modulo 4:
///   0  every stream runs as late as it can;
///   1  the first stream that the program created on a device runs at once, and the others late;
///   2  the reverse;
///   3  streams catch up at random moments.
void set_seed(std::uint64_t seed);

/// The message of the sticky error, or "" if there is none. Drops the work that is still queued
/// behind a fault and clears it, which a real device cannot do.
std::string take_fault();

/// The next collective, send or receive of `rank`, in any communicator, never finishes. Only
/// ncclCommAbort frees the streams that wait for it.
void hang_next_collective(int rank);

/// The same, but the communicator of `rank` also reports ncclRemoteError asynchronously.
void fail_next_collective(int rank);

/// While it is set, the calls of `rank` on non-blocking communicators stay in progress. -1 ends it.
void hold_launches(int rank);

/// Takes each device's threads for a process of their own, whose calls cannot block the others'.
void pretend_separate_processes(bool separate);

}  // namespace cuda_sim
