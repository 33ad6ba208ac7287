#pragma once

// Marks a small function that host and device code share. Inlining is forced because a CPU loop
// only vectorises, and only takes its caller's instruction set, once every call in it is gone.
#ifdef __CUDACC__
#define SHARDGRAD_INLINE __host__ __device__ __forceinline__
#else
#define SHARDGRAD_INLINE [[gnu::always_inline]] inline
#endif
