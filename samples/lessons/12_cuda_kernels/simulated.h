#pragma once

// Lets an ordinary C++ compiler build the lesson's kernels for the simulator.

#include "cuda_sim/kernels/intrinsics.h"
#include "grading/lesson.h"

#define __global__
#define __device__
#define __forceinline__ inline
// One block runs at a time, so a static variable is shared by exactly its threads.
#define __shared__ static

// The checks watch barriers, shuffles and global memory through these.
void note_barrier();
void note_shuffle();
void note_access(long long index, int size);
#define __syncthreads() (note_barrier(), __syncthreads())
#define __shfl_sync(...) (note_shuffle(), __shfl_sync(__VA_ARGS__))
#define __shfl_up_sync(...) (note_shuffle(), __shfl_up_sync(__VA_ARGS__))
#define __shfl_down_sync(...) (note_shuffle(), __shfl_down_sync(__VA_ARGS__))
#define __shfl_xor_sync(...) (note_shuffle(), __shfl_xor_sync(__VA_ARGS__))
