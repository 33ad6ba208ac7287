#include "shardgrad/kernels/cuda/cuda.h"

namespace shardgrad::kernels::cuda {

void run(Gpu& gpu, const Attention& kernel) {
  kernel.problem.with_cudnn ? run_cudnn(gpu, kernel) : run_own(gpu, kernel);
}

void run(Gpu& gpu, const AttentionBackward& kernel) {
  kernel.problem.with_cudnn ? run_cudnn(gpu, kernel) : run_own(gpu, kernel);
}

}  // namespace shardgrad::kernels::cuda
