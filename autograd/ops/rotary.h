#pragma once

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {
namespace ops {

/// Rotates each pair of features i and i + n of `x` [..., positions, 2n], by the angles whose
/// cosines and sines are given as [positions, n]. `nn::RotaryEmbedding` makes those.
Tensor rotary_embedding(const Tensor& x, const Tensor& cosines, const Tensor& sines);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
