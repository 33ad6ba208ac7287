#pragma once

// Lets an ordinary C++ compiler build the lesson's kernels for the simulator.

#include "cuda_sim/kernels/intrinsics.h"
#include "grading/lesson.h"

#define __global__
#define __device__
#define __forceinline__ inline
// One block runs at a time, so a static variable is shared by exactly its threads.
#define __shared__ static

// The checks watch barriers, shuffles and indices through these.
void note_barrier();
void note_warp_barrier(unsigned mask = ~0U);
void note_shuffle();
void check_index(long long index, int size);
#define __syncthreads() (note_barrier(), __syncthreads())
#define __syncthreads_count(...) (note_barrier(), __syncthreads_count(__VA_ARGS__))
#define __syncthreads_or(...) (note_barrier(), __syncthreads_or(__VA_ARGS__))
#define __syncthreads_and(...) (note_barrier(), __syncthreads_and(__VA_ARGS__))
#define __syncwarp(...) (note_warp_barrier(__VA_ARGS__), __syncwarp(__VA_ARGS__))
#define __shfl_sync(...) (note_shuffle(), __shfl_sync(__VA_ARGS__))
#define __shfl_up_sync(...) (note_shuffle(), __shfl_up_sync(__VA_ARGS__))
#define __shfl_down_sync(...) (note_shuffle(), __shfl_down_sync(__VA_ARGS__))
#define __shfl_xor_sync(...) (note_shuffle(), __shfl_xor_sync(__VA_ARGS__))

// The lesson is about sums that need no atomic operations.
void refuse_atomic(const char* name);
#define atomicAdd(...) (refuse_atomic("atomicAdd"), atomicAdd(__VA_ARGS__))
#define atomicExch(...) (refuse_atomic("atomicExch"), atomicExch(__VA_ARGS__))
#define atomicCAS(...) (refuse_atomic("atomicCAS"), atomicCAS(__VA_ARGS__))
#define atomicOr(...) (refuse_atomic("atomicOr"), atomicOr(__VA_ARGS__))
#define atomicMin(...) (refuse_atomic("atomicMin"), atomicMin(__VA_ARGS__))
#define atomicMax(...) (refuse_atomic("atomicMax"), atomicMax(__VA_ARGS__))
