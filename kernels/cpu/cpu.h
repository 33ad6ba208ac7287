#pragma once

#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels::cpu {

void run(const Map& kernel);
void run(const Sum& kernel);
void run(const SumOfSquares& kernel);
void run(const BinSquares& kernel);
void run(const Scale& kernel);
void run(const TopK& kernel);
void run(const Matmul& kernel);
void run(const Convolution& kernel);
void run(const Pool& kernel);
void run(const PoolBackward& kernel);
void run(const Gather& kernel);
void run(const ScatterAdd& kernel);
void run(const Random& kernel);
void run(const Norm& kernel);
void run(const NormBackward& kernel);
void run(const Rotate& kernel);
void run(const Softmax& kernel);
void run(const SoftmaxBackward& kernel);
void run(const CrossEntropy& kernel);
void run(const CrossEntropyBackward& kernel);
void run(const Attention& kernel);
void run(const AttentionBackward& kernel);
void run(const Adam& kernel);

}  // namespace shardgrad::kernels::cpu
