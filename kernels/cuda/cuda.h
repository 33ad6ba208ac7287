#pragma once

#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/kernels/kernels.h"

// Each `run` queues its work on the card's stream and returns. The card must be the current device.
namespace shardgrad::kernels::cuda {

using detail::Gpu;

void run(Gpu& gpu, const Map& kernel);
void run(Gpu& gpu, const Sum& kernel);
void run(Gpu& gpu, const SumOfSquares& kernel);
void run(Gpu& gpu, const BinSquares& kernel);
void run(Gpu& gpu, const Scale& kernel);
void run(Gpu& gpu, const TopK& kernel);
void run(Gpu& gpu, const Matmul& kernel);
void run(Gpu& gpu, const Convolution& kernel);
void run(Gpu& gpu, const Pool& kernel);
void run(Gpu& gpu, const PoolBackward& kernel);
void run(Gpu& gpu, const Gather& kernel);
void run(Gpu& gpu, const ScatterAdd& kernel);
void run(Gpu& gpu, const Random& kernel);
void run(Gpu& gpu, const Norm& kernel);
void run(Gpu& gpu, const NormBackward& kernel);
void run(Gpu& gpu, const Rotate& kernel);
void run(Gpu& gpu, const Softmax& kernel);
void run(Gpu& gpu, const SoftmaxBackward& kernel);
void run(Gpu& gpu, const CrossEntropy& kernel);
void run(Gpu& gpu, const CrossEntropyBackward& kernel);
void run(Gpu& gpu, const Attention& kernel);
void run(Gpu& gpu, const AttentionBackward& kernel);
void run(Gpu& gpu, const Adam& kernel);

// The two paths behind `Attention` and `AttentionBackward`.

void run_own(Gpu& gpu, const Attention& kernel);
void run_own(Gpu& gpu, const AttentionBackward& kernel);
void run_cudnn(Gpu& gpu, const Attention& kernel);
void run_cudnn(Gpu& gpu, const AttentionBackward& kernel);
/// Why cuDNN cannot do both forward and backward of this problem; empty if it can.
std::string cudnn_objection(Gpu& gpu, const AttentionProblem& problem);
std::string cudnn_objection(Gpu& gpu, const ConvolutionProblem& problem);

}  // namespace shardgrad::kernels::cuda
