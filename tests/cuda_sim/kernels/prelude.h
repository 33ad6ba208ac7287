#pragma once

// Included ahead of a .cu file, this lets the host compiler build it for the simulator.

// CUDA's headers would define this as nothing, giving each thread its own copy. One block runs at a
// time, so a static variable is shared by exactly its threads.
#define __shared__ static
#define __launch_bounds__(...)

#include <cuda_runtime.h>

#include "cuda_sim/kernels/intrinsics.h"
#include "cuda_sim/kernels/launch.h"

#define cudaLaunchKernelEx cuda_sim_launch
